-- The records of finished tasks, which are kept for a time and up to a count.
-- The list `finished` has an entry for each script that finished some: when, the count by then, and their ids.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')

local KEY, work = records.prefix .. 'finished', records.work
-- Records are dropped a page at a time, which is cheaper. `find` hides those that are overdue.
local SLACK = 128
local finished, ids = {}, {}

-- Even if it is overdue.
function finished.read(id)
  local packed = records.read(work, 'd' .. id)
  if not packed then return end
  local serial, at = struct.unpack('dd', packed)
  local queue, tenant, task, state, number = cmsgpack.unpack(packed:sub(17))
  return { serial = serial, at = at, queue = queue, tenant = tenant, task = task, state = state, number = number }
end

function finished.find(id)
  local record = finished.read(id)
  local ttl, most = rules.retention().status_ttl, rules.retention().status_max
  return record and record.at + ttl > store.now and record.serial > store.finished - most and record or nil
end

-- `lane` needs only its queue, tenant and task. `at` is by default now.
function finished.add(id, number, lane, state, at)
  store.finished, ids[#ids + 1] = store.finished + 1, id
  local packed = struct.pack('dd', store.finished, at or store.now)
    .. cmsgpack.pack(lane.queue, lane.tenant, lane.task, state, number)
  records.write(work, 'd' .. id, packed)
end

-- Drops about `most` overdue records, and returns whether there may be more.
function finished.trim(most)
  local ttl, kept = rules.retention().status_ttl, rules.retention().status_max
  local fields, last = {}, nil
  while #fields < most do
    local entry = redis.call('LINDEX', KEY, '0')
    if not entry then break end
    local at, serial, old_ids = unpack(cmsgpack.unpack(entry))
    if at + ttl > store.now and serial > store.finished - kept then break end
    redis.call('LPOP', KEY)
    for index = 1, #old_ids do
      fields[#fields + 1] = 'd' .. old_ids[index]
    end
    last = serial
  end
  if not last then return false end
  store.forgotten = last
  for index, packed in ipairs(redis.call('HMGET', work.key, unpack(fields))) do
    -- A later task may have had the same id.
    if packed and struct.unpack('d', packed) <= last then records.write(work, fields[index], false) end
  end
  return #fields >= most
end

records.before_commit(function()
  if not ids[1] then return end
  redis.call('RPUSH', KEY, cmsgpack.pack({ store.now, store.finished, ids }))
  if store.finished - store.forgotten > rules.retention().status_max + SLACK then finished.trim(2 * SLACK) end
end)

return finished
