-- An attempt is one run of a job, held by one worker under one ticket.
--@include gates
--@include clocks
--@include filing

-- What the calling worker should announce through Celery's signals.
local holds, pauses = {}, {}

local function report_hold(lane, gate, reason, wait)
  if reason == 'paused' then return end
  count_event('limit', lane, gate.name or 'retry-after')
  if reason ~= 'concurrency' then
    holds[#holds + 1] = { lane.task, lane.tenant, gate.name or false, gate.group or false, wait }
  end
end

-- The job must be out of its lane, and `gates` must have admitted it.
local function begin(worker, ticket, number, job, lane, gates)
  job.state, job.worker, job.ticket, job.started = 'running', worker, ticket, instant
  put(jobs, number, job)
  count_running(lane, 1)
  defer('HSET', prefix .. 'held:' .. worker, ticket, number)
  for _, gate in ipairs(gates) do
    if gate.has_slots then
      change_gate(gate.id).slots = gate.running + 1
      job.slots = job.slots or {}
      job.slots[#job.slots + 1] = gate.id
    end
  end
end

local freed = {}

local function free_slots(job, lane)
  count_running(lane, -1)
  defer('HDEL', prefix .. 'held:' .. job.worker, job.ticket)
  freed['tenant:' .. lane.tenant], freed['queue:' .. lane.queue] = true, true
  for _, id in ipairs(job.slots or NONE) do
    local state = change_gate(id)
    state.slots = (state.slots or 1) > 1 and state.slots - 1 or nil
    freed[id] = true
  end
  job.worker, job.ticket, job.slots, job.estimate, job.started = nil, nil, nil, nil, nil
end

local function record_failure(number, job, lane)
  count_event('outcome', lane, 'failed')
  record_end(number, job, lane, 'FAILED')
  local set = control('queue', lane.queue)
  if queue_policy(lane.queue).pause_on_error and not set.paused then
    put(controls, 'queue:' .. lane.queue, { draining = set.draining, paused = true, paused_by = job.id })
    call('SADD', prefix .. 'marked_queues', lane.queue)
    pauses[#pauses + 1] = { lane.queue, job.id }
  end
end

local outcomes = {}

function outcomes.Completed(number, job, lane)
  count_event('outcome', lane, 'completed')
  record_end(number, job, lane, 'COMPLETED')
  erase(number)
end

function outcomes.Failed(number, job, lane)
  record_failure(number, job, lane)
  erase(number)
end

-- A retry or a replacement was sent under the same id.
function outcomes.Continued(number, job, lane, outcome)
  local label = outcome.how
  count_event('outcome', lane, label)
  record_end(number, job, lane, label == 'retried' and 'SCHEDULED_FOR_RETRY' or 'COMPLETED', true)
  -- The replacement may be a plain task, whose end deletes nothing here.
  if label == 'replaced' then call('PEXPIRE', prefix .. 'checkpoint:' .. job.id, 30 * DAY) end
  erase(number)
end

function outcomes.Cancelled(number, job, lane, outcome)
  cancel(number, job, lane, 'revoked', { outcome.terminated, outcome.signum or false })
end

-- Back to the place it had, with no delivery spent.
function outcomes.Returned(number, job, lane)
  if job.revoked then return cancel(number, job, lane, 'revoked') end
  make_waiting(number, job, lane)
end

outcomes.Requeued = outcomes.Returned

function outcomes.Postponed(number, job, lane, outcome)
  local held = { id = lane.kin }
  for _, gate in ipairs(gates_of(lane, job)) do
    if outcome.limit and gate.name == outcome.limit then held = gate end
  end
  local state = change_gate(held.id)
  state.hold = max(state.hold or 0, instant + outcome.milliseconds)
  outcomes.Returned(number, job, lane)
end

function outcomes.Died(number, job, lane)
  job.deaths = (job.deaths or 0) + 1
  if lane.broker then
    -- Whether the message comes back is the broker's affair. If it does, it is filed anew.
    record_end('', job, lane, 'FAILED', true)
    unindex(number, job, lane)
    erase(number)
  elseif job.revoked or job.deaths < job.deliveries then
    outcomes.Returned(number, job, lane)
  else
    record_failure(number, job, lane)
    hand_over(number, job, lane, 'lost', job.deaths)
  end
end

-- The task's limits changed since the send.
function outcomes.Refiled(number, job, _, outcome)
  local lane = lane_for(outcome.lane)
  job.lane, job.costs = lane.id, outcome.costs
  outcomes.Returned(number, job, lane)
end

-- A stale settlement does nothing.
local function settle(worker, settlements)
  for _, settlement in ipairs(settlements) do
    local number, ticket, kind, runtime, outcome = unpack(settlement)
    local job = fetch(jobs, number)
    if job and job.worker == worker and job.ticket == ticket then
      local lane = fetch(lanes, job.lane)
      if runtime then correct_turn(lane, job.estimate, runtime) end
      free_slots(job, lane)
      outcomes[kind](number, job, lane, outcome)
    end
  end
  local words, at = { 'ZADD', TIMERS, 'XX', 'LT' }, tostring(now)
  for id in pairs(freed) do
    local size = #words
    words[size + 1], words[size + 2] = at, id
  end
  if #words > 4 then call(unpack(words)) end
end
