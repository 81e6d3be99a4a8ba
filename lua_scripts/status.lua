#!lua flags=allow-oom
-- Where one task is, and why it waits. Changes nothing.
--
-- request: { task id }
-- Returns false if the id is unknown, else its state, queue, tenant and task, with reason, limit and countdown.
--@include turns

local id = request[1]

local job
for _, number in ipairs(call('SRANDMEMBER', prefix .. 'live:id:' .. id, '20')) do
  local candidate = fetch(jobs, number)
  if not job or candidate.state == 'running' then job = candidate end
end
if not job then
  local done = call('GET', prefix .. 'done:' .. id)
  if not done then return encode(false) end
  done = decode(done)
  return encode({ state = done[1], queue = done[2], tenant = done[3], task = done[4] })
end

local lane = fetch(lanes, job.lane)
local status = { state = 'PENDING', queue = lane.queue, tenant = lane.tenant, task = lane.task }
if job.state == 'running' then
  status.state = 'RUNNING'
elseif job.state == 'scheduled' and job.too_costly then
  status.reason, status.limit = 'rate-limit', job.too_costly
elseif job.state == 'scheduled' and job.place / 100 > now then
  status.state = job.retry and 'SCHEDULED_FOR_RETRY' or 'SCHEDULED'
  status.reason, status.countdown = 'countdown', job.place / 100 - now
else
  local gate, reason, wait = worst_refusal(gates_for_turn(lane, job))
  if job.retry then status.state = 'SCHEDULED_FOR_RETRY' end
  status.reason, status.known = reason or 'queued', task_policy(lane.task).known
  if gate then
    status.limit, status.group = reason == 'paused' and gate.id or gate.name, gate.group
    status.countdown = wait < NEVER and wait or nil
  end
  if job.back_at and job.back_at > now then status.countdown = job.back_at - now end
end
return encode(status)
