-- Fair queueing, for the tenants of a queue and for the queues of a group of workers alike.
--
-- A `line` has a sorted set of accounts. An account's clock advances by the worker time that it uses, as it
-- uses it, over its weight. Time during which the line was empty costs nothing, as nobody wanted it.
--
-- line:    key, by_time, clock, wanted (milliseconds with somebody in line), seen_at, picked_at, size, weight, turn
-- account: member, clock, mark (the line's `wanted` when it last paid), running, estimate, weight, band, turn, in_line,
--          ahead (those of `running` that pay only as they end)
local records, store = require('lib.records'), require('lib.store')

local call, max = redis.call, math.max
local fair = {}

-- In milliseconds: the least that a start or a fruitless try costs, and an error that is not worth another look.
local LEAST, TOLERANCE = 0.05, 2
-- Any task may turn out long, so even a tiny one counts as this many milliseconds while it is under way.
local LEAST_ADVANCE = 5
-- The least difference between clocks that their scores show.
local TICK = 0.002
local MOST_LOOKS, STALE = 4, 100
local BAND, ASIDE = 1e12, '9e18'

-- For each line, the accounts whose score has changed. They move when the line is next read.
local moved = {}

local function move(line, account)
  local accounts = moved[line]
  if accounts then
    accounts[account] = true
  else
    moved[line] = { [account] = true }
  end
end

local function paying(account)
  return max(account.running - (account.ahead or 0), 0)
end

-- Tasks under way count in advance, or one account would take every free slot before it had paid for any.
local function score(line, account)
  if account.aside then return ASIDE end
  if not line.by_time then return string.format('%d', account.band * BAND + account.turn) end
  local estimate = account.estimate or line.estimate
  local advance = (paying(account) * max(estimate, LEAST_ADVANCE) + (account.ahead or 0) * estimate) / account.weight
  return string.format('%d', math.min((account.clock + advance) * 1000, 8e18))
end

local function flush(line)
  local words, size = {}, 0
  for account in pairs(moved[line]) do
    if account.in_line then
      words[size + 1], words[size + 2], size = score(line, account), account.member, size + 2
    end
  end
  moved[line] = nil
  if size > 0 then records.call_in_chunks('ZADD', line.key, words) end
end

local function charge(line, account, milliseconds)
  account.clock = account.clock + max(milliseconds / account.weight, TICK)
  -- The line's clock creeps even if only newcomers are served, or they could starve the rest.
  line.clock = line.clock + milliseconds / (2 * (line.weight + account.weight))
end

-- Charges the account for the time since it last paid, and returns that time.
local function accrue(line, account)
  if line.size > 0 then line.wanted = line.wanted + store.now - line.seen_at end
  line.seen_at = store.now
  local used = paying(account) * (line.wanted - account.mark)
  account.mark = line.wanted
  if used > 0 then charge(line, account, used) end
  return used
end

-- The account that goes next. `load(line, member)` gives an account, marked as changed.
local function first(line, load)
  local account
  for _ = 1, MOST_LOOKS do
    if moved[line] then flush(line) end
    account = load(line, call('ZRANGE', line.key, '0', '0')[1])
    if account.aside then return end
    local used = accrue(line, account)
    if used > 0 then move(line, account) end
    if used <= TOLERANCE or line.size == 1 or not line.by_time then break end
  end
  return account
end
fair.first, fair.move = first, move

function fair.clock(line, account)
  if accrue(line, account) > 0 then move(line, account) end
  return account.clock
end

-- An account banks nothing while it is away, and keeps its debts.
function fair.join(line, account, load)
  if line.size > 0 and line.by_time and store.now - line.picked_at > STALE then
    line.clock, line.picked_at = max(line.clock, (first(line, load) or line).clock), store.now
  end
  accrue(line, account)
  account.clock, account.turn = max(account.clock, line.clock - TICK), max(account.turn, line.turn - 1)
  account.in_line, line.size, line.weight = true, line.size + 1, line.weight + account.weight
  move(line, account)
end

function fair.leave(line, account)
  accrue(line, account)
  account.in_line, line.size = false, line.size - 1
  line.weight = line.size > 0 and line.weight - account.weight or 0
  call('ZREM', line.key, account.member)
end

function fair.reweigh(line, account, weight, band)
  accrue(line, account)
  if account.in_line then line.weight = line.weight + weight - account.weight end
  account.weight, account.band = weight, band
  move(line, account)
end

function fair.start(line, account, count, is_ahead)
  accrue(line, account)
  if is_ahead then account.ahead = (account.ahead or 0) + count end
  line.clock, line.picked_at, line.turn = max(line.clock, account.clock), store.now, line.turn + 2
  charge(line, account, count * LEAST)
  account.running, account.turn = account.running + count, line.turn
  move(line, account)
end

-- Jobs that were claimed ahead pay for the milliseconds that they have had slots. From now on they pay as others do.
function fair.catch_up(line, account, count, milliseconds)
  accrue(line, account)
  account.ahead = (account.ahead or 0) > count and account.ahead - count or nil
  if line.size > 0 then charge(line, account, milliseconds) end
  move(line, account)
end

-- `runtime` is the mean of those of the tasks that started, if any did.
function fair.stop(line, account, count, runtime)
  accrue(line, account)
  account.running = max(account.running - count, 0)
  if runtime then
    runtime = max(runtime, LEAST)
    account.estimate = runtime + ((account.estimate or runtime) - runtime) * 0.8 ^ count
    line.estimate = runtime + (line.estimate - runtime) * 0.9 ^ count
  end
  move(line, account)
end

-- The scheduler's own work for an account comes out of its share.
function fair.charge_try(line, account)
  account.clock = account.clock + LEAST / account.weight
  move(line, account)
end

local aside = {}

-- Passes the account over for the rest of this script.
function fair.set_aside(line, account)
  account.aside, aside[account] = true, line
  move(line, account)
end

function fair.bring_back(line, account)
  account.aside, aside[account] = nil, nil
  move(line, account)
end

records.before_commit(function()
  for account, line in pairs(aside) do
    fair.bring_back(line, account)
  end
  for line in pairs(moved) do
    flush(line)
  end
end)

return fair
