-- What follows each way in which an attempt can end. The job has left its worker.
local store, controls, tenants = require('lib.store'), require('lib.controls'), require('lib.tenants')
local queues, states, lanes = require('lib.queues'), require('lib.gate_states'), require('lib.lanes')
local jobs, finished, attempts = require('lib.jobs'), require('lib.finished'), require('lib.attempts')

local outcomes = {}

-- A task that puts itself back more often than this pauses a little longer each time, so that others get a start.
local FREE_RETURNS, PAUSE_STEP, LONGEST_PAUSE = 3, 10, 1000
-- After this many deaths, a job that was not alone in all of them runs alone.
local SUSPECT_AFTER = 2
local FAILING = { Failed = true, Unreadable = true, Died = true }

local function pause_on_error(job, lane)
  local limits, id = queues.find(lane.queue).limits, controls.scope_id('', lane.queue, '')
  local set = limits and limits.pause_on_error and (controls.get(id) or {})
  if set and not set.paused then
    controls.put(id, { draining = set.draining, paused = true, paused_by = job.id })
    attempts.pauses[#attempts.pauses + 1] = { lane.queue, job.id }
  end
end

function outcomes.Completed(number, job, lane)
  tenants.count_event(lane, 'outcome', 'completed')
  attempts.finish(number, job, lane, 'COMPLETED')
end

local function record_failure(number, job, lane, error)
  pause_on_error(job, lane)
  tenants.count_event(lane, 'outcome', 'failed')
  finished.add(job.id, number, lane, 'FAILED')
  require('lib.usage')(lane, job.was_counted and 0 or 1, 1, 0)
  if lane.kind ~= 'broker' then
    local task = require('lib.policies').in_force(queues.find(lane.queue), lane.task)
    require('lib.failures').keep(number, job, lane, error, not (task and task.forgets_failed))
  end
  jobs.unindex(number, job, lane)
end

function outcomes.Failed(number, job, lane, outcome)
  record_failure(number, job, lane, { name = outcome.error, text = outcome.text, traceback = outcome.traceback })
  jobs.erase(number, job)
end

-- Celery has yet to hear of this failure, so it becomes an ending.
function outcomes.Unreadable(number, job, lane, outcome)
  record_failure(number, job, lane, { name = 'DecodeError', text = outcome.error })
  require('lib.endings').add(number, job, lane, 'unreadable', outcome.error)
end

function outcomes.Continued(number, job, lane, outcome)
  local record = finished.read(job.id)
  -- What was sent under the same id may have finished already.
  local state = not (record and record.number > number)
    and (outcome.how == 'retried' and 'SCHEDULED_FOR_RETRY' or 'COMPLETED')
  tenants.count_event(lane, 'outcome', outcome.how)
  attempts.finish(number, job, lane, state)
end

function outcomes.Cancelled(number, job, lane, outcome)
  jobs.unindex(number, job, lane)
  require('lib.endings').cancel(
    number,
    job,
    lane,
    'revoked',
    outcome and { outcome.terminated, outcome.signum or false }
  )
end

local function put_back(number, job, lane)
  if job.extra.revoked then
    if lane.kind == 'broker' then require('lib.endings').cancel_message(number, 'revoked') end
    return outcomes.Cancelled(number, job, lane)
  end
  if job.extra.alone and lane.kind ~= 'alone' then lane = lanes.make(lane.id .. '\0alone', lane, 'alone') end
  job.lane = lane.id
  jobs.save(number, job)
  lanes.add(lane, number, job.place)
  if job.extra.expires then jobs.set_expiry(number, job, lane) end
end

outcomes.Unstarted = put_back

function outcomes.Returned(number, job, lane)
  jobs.note(number, job, 'redelivered', true)
  put_back(number, job, lane)
end

-- Returns whether the task has put itself back too often to keep its place.
local function yields(number, job, lane)
  local times = (job.extra.put_back or 0) + 1
  jobs.note(number, job, 'put_back', times)
  if times <= FREE_RETURNS or lane.kind == 'broker' then return false end
  job.place = lanes.place_after(math.min((times - FREE_RETURNS) * PAUSE_STEP, LONGEST_PAUSE))
  return true
end

function outcomes.Requeued(number, job, lane)
  if not yields(number, job, lane) then job.place = lanes.next_place() end
  outcomes.Returned(number, job, lane)
end

function outcomes.Postponed(number, job, lane, outcome)
  local gates, till, held_id = require('lib.gates'), store.now + outcome.milliseconds, nil
  for _, gate in ipairs(outcome.limit and gates.of(lane, job) or {}) do
    if gate.may_hold and gate.name == outcome.limit then held_id = gate.id end
  end
  if not held_id then
    local tenant = tenants.open(lane.tenant)
    held_id, tenant.hold_until = gates.hold_id(lane), math.max(tenant.hold_until, till)
  end
  local state = states.open(held_id)
  state.hold = math.max(state.hold or 0, till)
  jobs.note(number, job, 'postponed', (job.extra.postponed or 0) + 1)
  yields(number, job, lane)
  outcomes.Returned(number, job, lane)
end

function outcomes.Refiled(number, job, _, outcome)
  local filing = require('lib.filing')
  jobs.note(number, job, 'costs', outcome.costs[1] and outcome.costs or nil)
  put_back(number, job, filing.lane(filing.read(outcome.lane)))
end

-- Whether the message comes back is the broker's affair. If it does, it is filed anew, and finds its checkpoint.
local function died_in_broker(number, job, lane)
  if job.extra.checkpoint then
    job.extra.checkpoint = nil
    require('lib.lapses').put('@checkpoint:' .. number, store.now + require('lib.endings').BROKER_MEMORY, '')
  end
  -- One that was admitted ahead has more likely succeeded, or not started.
  if not job.was_ahead then finished.add(job.id, '', lane, 'FAILED') end
  jobs.unindex(number, job, lane)
  jobs.erase(number, job)
end

-- Only a death alone shows a job to be the cause, so only that can fail it, unless it may start just once.
function outcomes.Died(number, job, lane, _, crowd)
  if lane.kind == 'broker' then
    if job.deliveries > 1 then return died_in_broker(number, job, lane) end
    -- The broker may not have had its acknowledgement yet.
    require('lib.endings').cancel_message(number, 'lost')
  end
  local deaths, was_alone = (job.extra.deaths or 0) + 1, crowd == 1 or job.extra.alone
  jobs.note(number, job, 'deaths', deaths)
  if not job.extra.revoked and deaths >= job.deliveries and (was_alone or job.deliveries == 1) then
    local text = "The task's process or worker died on all of its " .. deaths .. ' deliveries.'
    record_failure(number, job, lane, { name = 'WorkerLostError', text = text })
    return require('lib.endings').add(number, job, lane, 'lost', deaths)
  end
  if not was_alone then job.extra.shared = true end
  if job.extra.shared and deaths >= math.min(SUSPECT_AFTER, job.deliveries - 1) then job.extra.alone = true end
  outcomes.Returned(number, job, lane)
end

local function follow(settlement, crowd)
  local number, _, name, runtime, outcome = unpack(settlement)
  local job = jobs.find(number)
  job.was_counted = runtime
  local lane = lanes.open(job.lane)
  local retry = job.extra.retry_job and jobs.find(job.extra.retry_job)
  if retry and retry.lane then
    if not retry.extra.key then require('lib.keys').unblock(job.extra.retry_job, retry) end
    -- However the attempt ended, the task goes on in its retry, and must not run again beside it.
    -- A broker may not have got the retry's message, though.
    if name ~= 'Cancelled' and lane.kind ~= 'broker' then
      name, outcome = 'Continued', { how = 'retried' }
    end
  end
  if job.extra.retry_job then job.extra.retry_job = nil end
  outcomes[name](number, job, lane, outcome, crowd)
end

return function(settlements, crowd)
  local has_failures = false
  for _, settlement in ipairs(settlements) do
    follow(settlement, crowd)
    has_failures = has_failures or FAILING[settlement[3]]
  end
  if has_failures then require('lib.failures').make_room() end
end
