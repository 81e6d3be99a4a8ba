-- Moving what is only for people: finished tasks' records, counters, and the names of standalone limiters.
local records, finished = require('lib.records'), require('lib.finished')
local old, old_jobs = require('migrate.old'), require('migrate.old_jobs')

local call, prefix, PAGE = redis.call, old.prefix, 50

-- The `done` keys stay until they expire, since old workers know a second copy of a message by them.
local function move_finished()
  local oldest = call('ZPOPMIN', prefix .. 'finished', PAGE)
  for index = 1, #oldest, 2 do
    local id, at = oldest[index], tonumber(oldest[index + 1])
    local packed, newer = call('GET', prefix .. 'done:' .. id), finished.read(id)
    if packed and not (newer and newer.at > at) then
      local state, queue, tenant, task, number = unpack(cmsgpack.unpack(packed))
      finished.add(id, number, { queue = queue, tenant = tenant, task = task }, state, at)
      if number ~= '' then old_jobs.drop_refiled(id, 0, old.microseconds(number)) end
    end
  end
  return #oldest == 2 * PAGE
end

local function move_hash(name, command)
  local flat = call('HRANDFIELD', prefix .. name, PAGE, 'WITHVALUES')
  for index = 1, #flat, 2 do
    call(command, records.prefix .. name, flat[index], flat[index + 1])
    call('HDEL', prefix .. name, flat[index])
  end
  return #flat == 2 * PAGE
end

-- Returns whether there may be more.
return function()
  if call('EXISTS', prefix .. 'turns') == 1 then call('COPY', prefix .. 'turns', records.prefix .. 'turns') end
  return move_finished() or move_hash('counters', 'HINCRBY') or move_hash('limiters', 'HSETNX')
end
