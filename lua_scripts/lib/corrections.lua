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

local function refund_entries(entries, amount, charge_ends)
  -- With no time for the charge, it was the latest.
  local first, last, direction = charge_ends and 1 or #entries, charge_ends and #entries or 1, charge_ends and 1 or -1
  for index = first, last, direction do
    local entry = entries[index]
    local taken = entry[1] >= (charge_ends or 0) - 1e-3 and min(entry[2], amount) or 0
    entry[2], amount = entry[2] - taken, amount - taken
  end
end

-- A refund pays off debt first, which brings room forward by one window. Returns what is left of the amount.
local function repay_entries(entries, amount, used, length)
  if #entries == 0 then return amount end
  local rounds = min(math.floor(amount / used), math.ceil((entries[1][1] - now) / length) - 1)
  for _, entry in ipairs(entries) do
    entry[1] = entry[1] - rounds * length
  end
  amount = amount - rounds * used
  while amount > 0 and entries[#entries][1] > now + length do
    local last = entries[#entries]
    local taken = min(last[2], amount)
    last[2], amount = last[2] - taken, amount - taken
    if last[2] <= 0 then table.remove(entries) end
    local at = #entries + 1
    while at > 1 and entries[at - 1][1] > last[1] - length do
      at = at - 1
    end
    table.insert(entries, at, { last[1] - length, taken })
  end
  return amount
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

function correct.sliding(state, limit, period, amount, slack, charged_at)
  local entries, used = read_entries(state), 0
  for _, entry in ipairs(entries) do
    used = used + entry[2]
  end
  if amount < 0 then
    if charged_at and charged_at + period + slack <= now then return end
    local left = repay_entries(entries, -amount, used, period + slack)
    refund_entries(entries, left, charged_at and charged_at + period + slack)
  else
    local fits = min(max(limit - used, 0), amount)
    entries[#entries + 1] = { now + period + slack, fits }
    if amount > fits then postpone_entries(entries, amount - fits, used + fits, period + slack) end
  end
  merge_entries(entries, limit)
  return write_entries(entries, #state > 0 and struct.unpack('d', state, 9) or now, period + slack)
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

function correct.smooth(state, limit, period, amount, slack)
  local spacing, level, at = (period + slack) / limit, 0, now
  if #state > 0 then
    level, at = struct.unpack('dd', state)
  end
  level = max(max(level - (now - at) / spacing, 0) + amount, 0)
  return struct.pack('dd', level, now), now + level * spacing + slack
end

-- A negative amount is a refund, which wakes those that wait.
return function(gate, amount, charged_at)
  local state = states.open(gate.id)
  state.windows = state.windows or {}
  for _, window in ipairs(gate.rate.windows) do
    local limit, period, name = unpack(window)
    local algorithm = correct[name == 'month' and name or gate.rate.algorithm]
    local packed, ends =
      algorithm(state.windows[name] or '', limit, period, amount, admission.slack(gate, period), charged_at)
    if packed then
      state.windows[name], state.ends = packed, max(state.ends or 0, ends)
    end
  end
  if amount < 0 then states.revisit(gate.id) end
end
