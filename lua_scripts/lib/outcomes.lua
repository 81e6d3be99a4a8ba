-- What follows each way in which an attempt can end, other than plain completion. The job has left its worker.
local store, controls, tenants = require('lib.store'), require('lib.controls'), require('lib.tenants')
local queues, states, lanes = require('lib.queues'), require('lib.gate_states'), require('lib.lanes')
local jobs, finished, attempts = require('lib.jobs'), require('lib.finished'), require('lib.attempts')

local outcomes = {}

-- A task that puts itself back more often than this pauses a little longer each time, so that others get a start.
local FREE_RETURNS, PAUSE_STEP, LONGEST_PAUSE = 3, 10, 1000
-- After this many deaths, a job that was not alone in all of them runs alone.
local SUSPECT_AFTER = 2

local function pause_on_error(job, lane)
  local limits, id = queues.find(lane.queue).limits, controls.scope_id('', lane.queue, '')
  local set = limits and limits.pause_on_error and (controls.get(id) or {})
  if set and not set.paused then
    controls.put(id, { draining = set.draining, paused = true, paused_by = job.id })
    attempts.pauses[#attempts.pauses + 1] = { lane.queue, job.id }
  end
end

function outcomes.Failed(number, job, lane)
  pause_on_error(job, lane)
  attempts.finish(number, job, lane, 'failed', 'FAILED')
end

-- The job has failed, and Celery has yet to hear of it.
local function fail_unreported(number, job, lane, verdict, detail)
  pause_on_error(job, lane)
  tenants.count_event(lane, 'outcome', 'failed')
  finished.add(job.id, number, lane, 'FAILED')
  jobs.unindex(number, job, lane)
  require('lib.endings').add(number, job, lane, verdict, detail)
end

function outcomes.Unreadable(number, job, lane, outcome)
  fail_unreported(number, job, lane, 'unreadable', outcome.error)
end

function outcomes.Continued(number, job, lane, outcome)
  local record = finished.read(job.id)
  -- What was sent under the same id may have finished already.
  local state = not (record and record.number > number) and (outcome.how == 'retried' and 'SCHEDULED_FOR_RETRY' or 'COMPLETED')
  attempts.finish(number, job, lane, outcome.how, state)
end

function outcomes.Cancelled(number, job, lane, outcome)
  jobs.unindex(number, job, lane)
  require('lib.endings').cancel(number, job, lane, 'revoked', outcome and { outcome.terminated, outcome.signum or false })
end

-- However the attempt ended, the task goes on in the retry that it sent. Running it again would double the task.
function outcomes.hand_to_retry(number, job, lane, name, outcome)
  local retry_number = job.extra.retry_job
  local retry = jobs.find(retry_number)
  if retry and retry.lane then
    local place = retry.extra.after
    jobs.note(retry_number, retry, 'after', nil)
    lanes.move(lanes.open(retry.lane), retry_number, retry, place)
  end
  if name == 'Cancelled' then return outcomes.Cancelled(number, job, lane, outcome) end
  outcomes.Continued(number, job, lane, { how = 'retried' })
end

local function put_back(number, job, lane)
  if job.extra.revoked then return outcomes.Cancelled(number, job, lane) end
  if job.extra.alone and lane.kind ~= 'alone' then lane = lanes.make(lane.id .. '\0alone', lane, 'alone') end
  job.lane = lane.id
  jobs.save(number, job)
  lanes.add(lane, number, job.place)
  if job.extra.expires then jobs.set_expiry(number, job, lane) end
end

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
  finished.add(job.id, '', lane, 'FAILED')
  jobs.unindex(number, job, lane)
  jobs.erase(number, job)
end

-- Only a death alone shows a job to be the cause, so only that can fail it, unless it may start just once.
function outcomes.Died(number, job, lane, _, crowd)
  if lane.kind == 'broker' then return died_in_broker(number, job, lane) end
  local deaths, was_alone = (job.extra.deaths or 0) + 1, crowd == 1 or job.extra.alone
  jobs.note(number, job, 'deaths', deaths)
  if not job.extra.revoked and deaths >= job.deliveries and (was_alone or job.deliveries == 1) then
    return fail_unreported(number, job, lane, 'lost', deaths)
  end
  if not was_alone then job.extra.shared = true end
  if job.extra.shared and deaths >= math.min(SUSPECT_AFTER, job.deliveries - 1) then job.extra.alone = true end
  outcomes.Returned(number, job, lane)
end

return outcomes
