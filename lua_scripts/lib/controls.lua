-- What operators have set: pauses and drains by scope, changed limits, and tasks' rates.
local records, store = require('lib.records'), require('lib.store')

local KEY = records.prefix .. 'controls'
local controls, known = {}, {}

-- A tenant's id comes last, since only that may hold any character. The empty text stands for "any".
function controls.scope_id(tenant, queue, task)
  return 'scope:' .. queue .. '\0' .. task .. '\0' .. tenant
end

local function prefetch(ids)
  for index, packed in ipairs(redis.call('HMGET', KEY, unpack(ids))) do
    if known[ids[index]] == nil then known[ids[index]] = packed and cmsgpack.unpack(packed) end
    if store.upgrading then known[ids[index]] = require('migrate.controls').read(ids[index], known[ids[index]]) end
  end
end

function controls.get(id)
  if store.controls == 0 then return end
  if known[id] == nil then prefetch({ id }) end
  return known[id] or nil
end

-- An empty record is deleted.
function controls.put(id, set)
  if store.upgrading then require('migrate.controls').write(id, set) end
  local before = redis.call('HGET', KEY, id)
  store.drains = store.drains + (set.draining and 1 or 0) - (before and cmsgpack.unpack(before).draining and 1 or 0)
  known[id] = next(set) and set or false
  if known[id] then
    redis.call('HSET', KEY, id, cmsgpack.pack(set))
  else
    redis.call('HDEL', KEY, id)
  end
  store.controls = redis.call('HLEN', KEY) + (store.upgrading and 1 or 0)
end

-- The id of a scope that covers this work, and has `flag` ('paused' or 'draining') set.
function controls.covering(flag, tenant, queue, task)
  if store.controls == 0 then return end
  local id = controls.scope_id
  local ids = { id('', queue, task), id('', '', task), id('', queue, '') }
  if tenant ~= '' then
    ids[4], ids[5], ids[6] = id(tenant, queue, task), id(tenant, '', task), id(tenant, queue, '')
    ids[7] = id(tenant, '', '')
  end
  if known[ids[1]] == nil or known[ids[4] or ids[1]] == nil then prefetch(ids) end
  for index = #ids, 1, -1 do
    local set = controls.get(ids[index])
    if set and set[flag] then return ids[index] end
  end
end

return controls
