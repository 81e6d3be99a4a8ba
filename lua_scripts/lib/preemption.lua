-- The set `preemptible:<queue>` has the running jobs that may be asked to step aside.
local records, tenants, queues, jobs =
  require('lib.records'), require('lib.tenants'), require('lib.queues'), require('lib.jobs')

local preemption = {}

function preemption.key(queue_name)
  return records.prefix .. 'preemptible:' .. queue_name
end

function preemption.enlist(number, job, lane)
  jobs.note(number, job, 'preemptible', true)
  redis.call('SADD', preemption.key(lane.queue), number)
end

-- How many tasks the flow's tenant runs in the queues that this group of workers serves.
function preemption.slots(flow, group)
  local count = 0
  for _, name in ipairs(cmsgpack.unpack(tenants.find(flow.member).queues)) do
    -- An empty queue may have been swept before this tenant's flow in it.
    local queue = queues.find(name)
    local each = queue and queue.shares[group] and records.get(tenants.flow_kind, name .. '\0' .. flow.member)
    count = count + (each and each.running or 0)
  end
  return count
end

-- Whether one more slot is the asker's due, if the other tenant is left with `left`.
function preemption.is_due(asker, other, left, group)
  if asker.band ~= other.band then return asker.band < other.band end
  local has = preemption.slots(asker, group)
  return has == 0 or left / other.weight >= (has + 1) / asker.weight
end

-- The job has stopped. If it was asked to, its slot is added to `owed`, and the flow that asked may ask again at once.
function preemption.release(number, job, lane, owed)
  redis.call('SREM', preemption.key(lane.queue), number)
  local asker = job.extra.preempted_for
  job.extra.preemptible, job.extra.preempted_for = nil, nil
  if not asker then return end
  -- It started in time, and must not lose its work for having made room.
  if job.extra.expires then require('lib.timers').unset(lane.tenant, 'x' .. number) end
  local flow = tenants.of(lane)
  job.extra.expires, flow.asked_at = nil, require('lib.store').now
  if records.get(tenants.flow_kind, asker.queue .. '\0' .. asker.tenant) then
    local asking = tenants.open_flow(asker.queue, asker.tenant)
    asking.asked_at, owed[#owed + 1] = nil, { asker.queue, asking, lane.queue, flow }
  end
end

-- The queue and flow that get an owed slot. While tasks are slow to stop, more are asked than are due, and those
-- slots go back. Otherwise two tenants would take the whole pool from each other for ever.
function preemption.heir(slot, group)
  local askers_queue, asker, givers_queue, giver = unpack(slot)
  if preemption.is_due(asker, giver, preemption.slots(giver, group), group) then
    return queues.open(askers_queue), asker
  end
  return queues.open(givers_queue), giver
end

return preemption
