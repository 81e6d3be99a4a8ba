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

-- The job has stopped. If it was asked to, the flow that asked is added to `owed`, and may ask again at once.
function preemption.release(number, job, lane, owed)
  redis.call('SREM', preemption.key(lane.queue), number)
  local asker = job.extra.preempted_for
  job.extra.preemptible, job.extra.preempted_for = nil, nil
  if asker and records.get(tenants.flow_kind, asker.queue .. '\0' .. asker.tenant) then
    local flow = tenants.open_flow(asker.queue, asker.tenant)
    flow.asked_at, owed[#owed + 1] = nil, { queues.open(asker.queue), flow }
  end
end

return preemption
