-- What each tenant's tasks used, by UTC day. It is counted in the script that settles, so a resend counts nothing.
--
-- The hash `usage:<day>` has a field "<task's number>:<tenant>" for each row, whose value is runs, failures,
-- milliseconds, and costs by their limits' numbers. `usage_names` has the numbers, which keep a row small.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')

local call, DAY, NAMES = redis.call, 86400000, records.prefix .. 'usage_names'

local numbers = {}

local function number_of(name)
  local number = numbers[name] or call('HGET', NAMES, name)
  if not number then
    number = tostring(call('HLEN', NAMES))
    call('HSET', NAMES, name, number)
  end
  numbers[name] = number
  return number
end

-- `costs` is by the limit's name, if there are any.
return function(lane, runs, failures, milliseconds, costs)
  local ttl, day = rules.retention().usage_ttl, math.floor(store.now / DAY)
  if ttl == 0 then return end
  local name, field = string.format('usage:%d', day), number_of(lane.task) .. ':' .. lane.tenant
  local packed = call('HGET', records.prefix .. name, field)
  local row = packed and cmsgpack.unpack(packed) or { 0, 0, 0 }
  if not packed then require('lib.lapses').put('@' .. name, (day + 1) * DAY + ttl, '') end
  row[1], row[2], row[3] = row[1] + runs, row[2] + failures, row[3] + milliseconds
  if costs then
    row[4] = row[4] or {}
    for limit, cost in pairs(costs) do
      local number = number_of(limit)
      row[4][number] = (row[4][number] or 0) + cost
    end
  end
  call('HSET', records.prefix .. name, field, cmsgpack.pack(row))
end
