-- Format 1's workers. A queue stays theirs until a new worker serves it, so a deploy can go queue by queue.
local records, store, queues = require('lib.records'), require('lib.store'), require('lib.queues')
local old = require('migrate.old')

local call, prefix = redis.call, old.prefix
local LEASES = prefix .. 'leases'
local fleet, known = {}, nil

local function has_new_worker(name)
  local queue = queues.find(name)
  return store.live_until > store.now and queue ~= nil and next(queue.shares) ~= nil
end

-- After a silence from every worker, Redis itself may have been away: each old one gets a lease to come back.
local function is_steady(lease)
  local renewed, steady =
    tonumber(records.read(records.meta, 'renewed')), tonumber(records.read(records.meta, 'steady'))
  return renewed and steady and store.now - renewed <= lease / 2 and store.now >= steady + lease
end

-- Those whose lease has not run out, each with its `id`, `queues` and `backlog`.
function fleet.live()
  if known then return known end
  known = {}
  for index, id in ipairs(call('ZRANGE', LEASES, store.now, '+inf', 'BYSCORE')) do
    known[index] = cmsgpack.unpack(call('HGET', prefix .. 'workers', id))
    known[index].id = id
  end
  return known
end

-- The queues whose jobs stay in format 1, as a set: those that only old workers serve, and those whose messages the
-- broker may hand to one. A new worker that gets such a message moves just that job.
function fleet.kept_queues()
  local kept = {}
  for _, worker in ipairs(fleet.live()) do
    for _, name in ipairs(worker.queues) do
      if worker.backlog == 'broker' or not has_new_worker(name) then kept[name] = true end
    end
  end
  return kept
end

-- Without its `serial`, a worker is given no task, but goes on renewing, saving checkpoints and reporting.
-- One on the broker backlog is left to work, since it would keep every message that the broker hands it.
function fleet.fence()
  for _, worker in ipairs(fleet.live()) do
    local is_replaced = worker.backlog == 'redis'
    for _, name in ipairs(worker.queues) do is_replaced = is_replaced and has_new_worker(name) end
    if is_replaced then call('HDEL', prefix .. 'held:' .. worker.id, 'serial') end
  end
end

function fleet.may_start_tasks()
  for _, worker in ipairs(fleet.live()) do
    if call('HEXISTS', prefix .. 'held:' .. worker.id, 'serial') == 1 then return true end
  end
  return false
end

function fleet.is_gone()
  return call('EXISTS', LEASES) == 0
end

function fleet.is_dead(id)
  return (tonumber(call('ZSCORE', LEASES, id)) or 0) < store.now
end

-- The jobs of one dead worker, once no old worker is left to take them back. A worker that has none is forgotten.
function fleet.orphans(lease)
  local id = not fleet.live()[1] and is_steady(lease) and call('ZRANGE', LEASES, '0', '0')[1]
  if not id then return {} end
  call('HDEL', prefix .. 'held:' .. id, 'serial')
  local numbers = call('HVALS', prefix .. 'held:' .. id)
  if not numbers[1] then
    call('ZREM', LEASES, id)
    call('HDEL', prefix .. 'workers', id)
  end
  return numbers
end

return fleet
