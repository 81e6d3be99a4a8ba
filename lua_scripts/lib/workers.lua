-- What a claim needs to know of its worker.
--
-- serial    of its last claim
-- only      its queue, if it has just one; else it takes its queues in the order of its group's line
-- running   how many attempts it holds
-- asleep    it is listed as idle
-- isolation see `lib.suspects`
local records = require('lib.records')

local workers = {}

local function decode(packed, id)
  local serial, running, lease, policy, group, only, asleep, isolation = cmsgpack.unpack(packed)
  return {
    id = id,
    serial = serial,
    running = running,
    lease = lease,
    policy = policy,
    group = group,
    only = only,
    asleep = asleep,
    isolation = isolation,
  }
end

local function encode(worker)
  return cmsgpack.pack(
    worker.serial,
    worker.running,
    worker.lease,
    worker.policy,
    worker.group,
    worker.only,
    worker.asleep,
    worker.isolation
  )
end

local worker_kind = records.new_kind(records.meta, 'w', decode, encode)

-- The worker, marked as changed; or nothing if it is not registered.
function workers.open(id)
  local worker = records.get(worker_kind, id)
  if worker then worker_kind.changed[id] = true end
  return worker
end

-- A record of false removes it.
function workers.save(id, worker)
  records.put(worker_kind, id, worker)
end

-- The hash of its attempts: job numbers by ticket.
function workers.held_key(id)
  return records.prefix .. 'held:' .. id
end

-- Whether an attempt is no longer its worker's. One that Redis has merely forgotten is, since nobody else has it.
function workers.has_lost(id, ticket, job)
  if job then return not (job.worker == id and job.ticket == ticket) end
  return require('lib.lapses').get('x' .. id) ~= nil
end

-- Whether any of the queues that the worker serves owes results.
function workers.has_endings(worker)
  if require('lib.store').endings == 0 then return false end
  for _, name in ipairs(redis.call('SMEMBERS', records.prefix .. 'endings')) do
    local queue = require('lib.queues').find(name)
    if queue and queue.shares[worker.group] then return true end
  end
  return false
end

return workers
