-- Format 1's keys. They share format 2's hash slot, so one script can change both.
--
-- Its hashes hold MessagePack maps. `old.last` is when its own code last wrote, so nothing here may set that field.
local records = require('lib.records')

local prefix = records.prefix:sub(1, -#'2:' - 1) .. '1:'
local old = {
  prefix = prefix, META = prefix .. 'meta', NEVER = 1e15,
  -- Format 2's notes on the upgrade, which go when it is over.
  NOTES = records.prefix .. 'upgrade',
  -- The flow and the tier under which format 1 counts format 2's jobs.
  ELSEWHERE = '(format 2)',
}

local hashes = {}

local function hash(name)
  local key, rows, changed, methods = prefix .. name, {}, {}, {}
  hashes[key] = { rows = rows, changed = changed }

  function methods.find(id)
    if rows[id] == nil then
      local packed = redis.call('HGET', key, id)
      rows[id] = packed and cmsgpack.unpack(packed)
    end
    return rows[id] or nil
  end

  -- A row of false deletes the record.
  function methods.put(id, row)
    rows[id], changed[id] = row, true
    return row
  end

  return methods
end

old.jobs, old.lanes, old.tenants, old.queues = hash('jobs'), hash('lanes'), hash('tenants'), hash('queues')

-- Whether its code has left anything. A standalone limiter writes no `meta`, and a closed format's is a string.
function old.is_in_use()
  local kind = redis.call('TYPE', old.META).ok
  return kind == 'hash' or (kind == 'none' and redis.call('EXISTS', prefix .. 'limiters') == 1)
end

-- Has old workers look again at those who wait at a gate.
function old.revisit(gate_id)
  redis.call('ZADD', prefix .. 'timers', 'XX', 'LT', '0', gate_id)
end

-- Of the job with this number. Format 1's numbers and places count hundredths of a millisecond.
function old.microseconds(number)
  return #number < 16 and number * 10 or tonumber(number)
end

records.before_commit(function()
  for key, each in pairs(hashes) do
    for id in pairs(each.changed) do
      local row = each.rows[id]
      if row then redis.call('HSET', key, id, cmsgpack.pack(row)) else redis.call('HDEL', key, id) end
    end
  end
end)

return old
