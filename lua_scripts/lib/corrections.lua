-- Correcting what a rate was charged. An overrun is a debt that later windows pay, and a refund goes to the window
-- that was charged. Each function takes a window's packed state, and returns the new one and when that is empty.
local store, states, admission, windows =
  require('lib.store'), require('lib.gate_states'), require('lib.admission'), require('lib.windows')

local min, max, now = math.min, math.max, store.now
local correct = {}

-- The live entries of a sliding window, as { expiry, amount }.
local function read_entries(state)
  local entries, before = {}, #state > 0 and struct.unpack('d', state) or 0
  for at = 17, #state, 16 do
    local expiry, total = struct.unpack('dd', state, at)
    if expiry > now then entries[#entries + 1] = { expiry, total - before } end
    before = total
  end
  return entries
end

-- The newest entry must not look newly opened, or each charge that follows a correction would put it off.
local function write_entries(entries, opened, length)
  local parts, total, last = { '' }, 0, now
  for _, entry in ipairs(entries) do
    if entry[2] > 0 then
      total, last = total + entry[2], max(last, entry[1])
      parts[#parts + 1] = struct.pack('dd', last, total)
    end
  end
  parts[1] = struct.pack('dd', 0, min(opened, last - length))
  return table.concat(parts), last
end

-- Returns what is left of the amount.
local function refund_entries(entries, amount, charge_ends)
  -- With no time for the charge, it was the latest.
  local first, last, direction = charge_ends and 1 or #entries, charge_ends and #entries or 1, charge_ends and 1 or -1
  for index = first, last, direction do
    local entry = entries[index]
    local taken = entry[1] >= (charge_ends or 0) - 1e-3 and min(entry[2], amount) or 0
    entry[2], amount = entry[2] - taken, amount - taken
  end
  return amount
end

-- Undoes `postpone_entries`, and returns the debt: all that lasts beyond `horizon`. So does the charge of a task that
-- has just been claimed ahead, which must not end sooner for it. Also returns until when to charge the debt.
local function recall_entries(entries, length, horizon)
  local debt, ends = 0, now + length
  for _, entry in ipairs(entries) do
    if entry[1] <= horizon + require('lib.ahead').LATEST then ends = max(ends, entry[1]) end
    local rounds = max(math.ceil((entry[1] - horizon) / length), 0)
    entry[1], debt = entry[1] - rounds * length, debt + rounds * entry[2]
  end
  if debt > 0 then table.sort(entries, function(one, other) return one[1] < other[1] end) end
  return debt, ends
end

-- Room that would have come free is used up for one more window, the earliest first.
local function postpone_entries(entries, debt, total, length)
  local rounds = math.floor(debt / total)
  debt = debt - rounds * total
  for _, entry in ipairs(entries) do
    entry[1] = entry[1] + rounds * length
  end
  for index = 1, #entries do
    local taken = min(entries[index][2], debt)
    if taken > 0 then entries[#entries + 1] = { entries[index][1] + length, taken } end
    entries[index][2], debt = entries[index][2] - taken, debt - taken
  end
end

-- Neighbours merge into the later one, so that corrections cannot make the state grow without bound.
local function merge_entries(entries, limit)
  for index = 1, #entries - 1 do
    local entry, following = entries[index], entries[index + 1]
    if entry[2] + following[2] <= limit / 128 then
      entry[2], following[2] = 0, entry[2] + following[2]
    end
  end
end

-- A refund makes room in the window that was charged. Any debt is charged anew, and so has the first claim on that.
function correct.sliding(state, limit, period, amount, slack, charged_at)
  local entries, length, used = read_entries(state), period + slack, 0
  if amount < 0 and charged_at and charged_at + length <= now then return end
  -- A limiter shares its windows with tasks, whose charges last a little longer than its own.
  local debt, ends = recall_entries(entries, length, now + period + admission.slack({ starts = true }, period) + 1e-3)
  if amount >= 0 then
    debt = debt + amount
  elseif charged_at then
    debt = max(debt - refund_entries(entries, -amount, charged_at + length), 0)
  else
    refund_entries(entries, max(-amount - debt, 0))
    debt = max(debt + amount, 0)
  end
  for _, entry in ipairs(entries) do
    used = used + entry[2]
  end
  local fits = min(max(limit - used, 0), debt)
  entries[#entries + 1] = { ends, fits }
  if debt > fits then postpone_entries(entries, debt - fits, used + fits, length) end
  merge_entries(entries, limit)
  return write_entries(entries, #state > 0 and struct.unpack('d', state, 9) or now, length)
end

function correct.fixed(state, limit, period, amount, _, charged_at)
  local ends, used, debt = windows.read_fixed(now, state, limit, period)
  if amount < 0 and charged_at and windows.fixed_ends(charged_at, limit, period, 0) <= now then return end
  local total = max(used + debt + amount, 0)
  debt = max(total - max(limit, used), 0)
  return struct.pack('ddd', ends, total - debt, debt), windows.fixed_ends(now, limit, period, debt)
end

function correct.month(state, limit, _, amount, slack, charged_at)
  return correct.fixed(state, limit, false, amount, slack, charged_at)
end

-- An estimate that was too high may have drained by now, and held others back meanwhile. Its refund is then credit,
-- of at most `most_credit`.
function correct.smooth(state, limit, period, amount, slack, _, most_credit)
  local level, spacing = windows.read_smooth(now, state, limit, period, slack)
  level = max(level + amount, min(level, -most_credit))
  return struct.pack('dd', level, now), now + math.abs(level) * spacing + slack
end

-- A negative amount is a refund, which wakes those that wait. A run gives the time and the size of its charge.
return function(gate, amount, charged_at, charge)
  local state = states.open(gate.id)
  -- No burst is then larger than one start that the limit has admitted, and none is saved up while nobody waits.
  local most_credit = (state.line or state.pace) and charge or 0
  state.windows = state.windows or {}
  for _, window in ipairs(gate.rate.windows) do
    local limit, period, name = unpack(window)
    local algorithm, slack = correct[name == 'month' and name or gate.rate.algorithm], admission.slack(gate, period)
    local packed, ends = algorithm(state.windows[name] or '', limit, period, amount, slack, charged_at, most_credit)
    if packed then
      state.windows[name], state.ends = packed, max(state.ends or 0, ends)
    end
  end
  if amount < 0 then states.revisit(gate.id) end
end
