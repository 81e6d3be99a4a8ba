-- Timers, in one list for each owner. Owners take turns, so one tenant's flood of timers delays no other's.
local records, store = require('lib.records'), require('lib.store')

local call, OWNERS = redis.call, records.prefix .. 'timers'
local timers = {}

local function first_score(key)
  return tonumber(call('ZRANGE', key, '0', '0', 'WITHSCORES')[2]) or store.NEVER
end

function timers.set(owner, entry, at)
  at = at > store.now and math.ceil(at) or math.floor(store.now)
  local score = string.format('%d', at)
  call('ZADD', OWNERS .. ':' .. owner, score, entry)
  call('ZADD', OWNERS, 'LT', score, owner)
  if at < store.next_timer then store.next_timer = at end
end

function timers.unset(owner, entry)
  local key = OWNERS .. ':' .. owner
  if call('ZREM', key, entry) == 1 and call('EXISTS', key) == 0 then call('ZREM', OWNERS, owner) end
end

-- Removes up to `most` of one owner's due timers, and adds them to `due`.
function timers.take_own(owner, most, due)
  local key = OWNERS .. ':' .. owner
  local first, taken = call('ZRANGE', key, '0', most, 'WITHSCORES'), 0
  while taken < most and first[2 * taken + 1] and tonumber(first[2 * taken + 2]) <= store.now do
    due[#due + 1], taken = first[2 * taken + 1], taken + 1
  end
  if taken > 0 then call('ZREMRANGEBYRANK', key, '0', taken - 1) end
  local following = tonumber(first[2 * taken + 2])
  if following then
    call('ZADD', OWNERS, math.max(following, math.floor(store.now)), owner)
  else
    call('ZREM', OWNERS, owner)
  end
  return due
end

-- Removes about `most` due timers, and returns them.
function timers.take(most)
  local due = {}
  local owners = call('ZRANGE', OWNERS, '-inf', string.format('%d', store.now), 'BYSCORE', 'LIMIT', '0', most)
  for _, owner in ipairs(owners) do
    timers.take_own(owner, math.floor(most / #owners), due)
  end
  store.next_timer = first_score(OWNERS)
  return due
end

return timers
