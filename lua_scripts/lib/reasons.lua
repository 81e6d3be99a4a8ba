-- Where a job is, and why it waits.
local store, queues, policies = require('lib.store'), require('lib.queues'), require('lib.policies')
local admission, lanes, gates = require('lib.admission'), require('lib.lanes'), require('lib.gates')

local function is_served(lane)
  local queue = queues.find(lane.queue)
  return store.live_until > store.now and next(queue.shares) and policies.in_force(queue, lane.task)
end

-- Returns its state, queue, tenant and task, and maybe a reason, a limit with its group, and a countdown.
return function(job, lane)
  local extra = job.extra
  local status = {
    state = extra.retry and 'SCHEDULED_FOR_RETRY' or 'PENDING',
    queue = lane.queue,
    tenant = lane.tenant,
    task = lane.task,
  }
  local is_early = lanes.is_scheduled(lane, job) and job.place > lanes.horizon()
  if job.worker then
    status.state = 'RUNNING'
  elseif job.place == lanes.NO_PLACE then
    status.reason = extra.key and extra.key.kind or 'queued'
  elseif is_early and extra.too_costly then
    status.reason, status.limit = 'rate-limit', extra.too_costly
  elseif is_early and not extra.put_back then
    status.state = extra.retry and 'SCHEDULED_FOR_RETRY' or 'SCHEDULED'
    status.reason, status.countdown =
      extra.key and extra.key.quiet and not extra.retry and 'debounce' or 'countdown', job.place / 1000 - store.now
  else
    local gate, reason, wait = admission.worst_refusal((gates.of(lane, job)), 1)
    status.reason = reason or is_served(lane) and 'queued' or 'no-worker'
    if gate then
      status.limit, status.group = reason == 'paused' and gate.id or gate.name, gate.group
      status.countdown = wait < store.NEVER and wait or nil
    end
    if extra.back_at and extra.back_at > store.now then status.countdown = extra.back_at - store.now end
  end
  return status
end
