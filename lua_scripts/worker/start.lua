#!lua flags=allow-oom
-- Settles a worker's finished attempts, then admits messages that it took from the broker.
-- A refusal books nothing. A resend gets the same answers, and charges nothing twice.
--
-- request: { worker, longest countdown, offers, free slots, settlements }
--   offers  { job, task id, ticket }; those beyond the free slots are admitted only as `lib.ahead` allows
-- Returns { answers, holds, pauses }. An answer is one of
--   { 'run', queue, tenant, tier, admitted at, wait for a worker, wait for a limit, RetryAfters so far }
--   { 'ahead', ... }                      the same, for one that may wait for a slot
--   { 'wait' }                            offer it again, once it has a slot
--   { 'later', queue, tier, countdown }   publish it again
--   { 'keep', countdown }                 offer it again, without publishing
--   { 'file' }, { 'cancelled', verdict }, { 'duplicate' }
local records = require('lib.records')

local worker_id, longest, offers, free, settlements = unpack(cmsgpack.unpack(ARGV[1]))
records.prefetch(records.meta, { 'format', 'store', 'offset', 'stopped_at', 'retention', 'w' .. worker_id })

local store, lapses = require('lib.store'), require('lib.lapses')
local workers, tenants = require('lib.workers'), require('lib.tenants')
local queues, policies, states = require('lib.queues'), require('lib.policies'), require('lib.gate_states')
local admission, gates_of, lanes = require('lib.admission'), require('lib.gates').of, require('lib.lanes')
local jobs, attempts = require('lib.jobs'), require('lib.attempts')

local min, max, now, NONE = math.min, math.max, store.now, {}

-- A task that is back in its place and finds the gate about to open does not go round again.
local SHORT_WAIT = 250
local RECHECK, RESEND_MEMORY = 1000, 900000

-- The time between the returns of tasks that one gate refused.
local function spacing_at(gate, reason, lane)
  if reason == 'concurrency' then
    return max(tenants.of(lane).estimate or queues.find(lane.queue).estimate, 20) / gate.cap
  end
  local spacing = 0
  for _, window in ipairs(gate.rate and gate.rate.windows or NONE) do
    local limit, period, name = unpack(window)
    -- Only the windows that are shut set the pace.
    if not (gate.after or NONE)[name] then spacing = max(spacing, period * 1.015 / limit) end
  end
  return spacing
end

local function countdown_for(number, job, lane, gate, reason, wait)
  -- Tasks with no place within the longest countdown are spread over its second half.
  local far = longest * (0.5 + number % 101 / 200)
  if reason == 'paused' or wait == admission.IMPOSSIBLE then return far end
  if reason == 'concurrency' then wait = min(25 * 2 ^ job.extra.refusals, RECHECK) end
  local state, spacing = states.open(gate.id), spacing_at(gate, reason, lane)
  local is_same_pace = state.pace and (reason == 'concurrency' or state.pace.spacing == spacing)
  local place = max(is_same_pace and state.pace.tail or 0, now + wait)
  if place - now > longest then return far end
  state.pace = { tail = place + spacing * (reason == 'concurrency' and 1 or gate.cost or 1), spacing = spacing }
  return place - now
end

local function refuse(number, job, lane, gate, reason, wait)
  local back_at, by = job.extra.back_at, cmsgpack.pack(reason, gate.id, gate.rate, gate.cap)
  if back_at and wait <= SHORT_WAIT and back_at <= now + SHORT_WAIT then return { 'keep', wait } end
  -- What changed is not what holds it.
  if back_at and back_at > now + SHORT_WAIT and job.extra.refused_by == by then return { 'keep', back_at - now } end
  if not back_at then tenants.count(lane, 'held', 1) end
  jobs.note(number, job, 'refusals', min((job.extra.refusals or 0) + 1, 10))
  local countdown = countdown_for(number, job, lane, gate, reason, wait)
  job.extra.back_at, job.extra.refused_at, job.extra.refused_by = now + countdown, now, by
  attempts.report_hold(lane, gate, reason, countdown)
  return { 'later', lane.queue, tenants.of(lane).tier, countdown }
end

local function answer_for_missing(number, id)
  local verdict = lapses.get('n' .. number)
  -- The mark outlives this answer only for the sake of a resend.
  if verdict then lapses.put('n' .. number, now + RESEND_MEMORY, verdict) end
  if verdict == 'lost' then return { 'duplicate' } end
  if verdict or lapses.get('vid:' .. id) == '' then return { 'cancelled', verdict or 'revoked' } end
  local record = require('lib.finished').read(id)
  if not record or record.number ~= number then return require('migrate.jobs').answer(number, id) or { 'file' } end
  return record.state == 'CANCELLED' and { 'cancelled', 'revoked' } or { 'duplicate' }
end

local function run(job, lane, tier, back_at)
  local for_worker, for_limit = attempts.waits(job, back_at)
  local how = job.ahead and 'ahead' or 'run'
  return { how, lane.queue, lane.tenant, tier, job.started, for_worker, for_limit, job.extra.postponed or 0 }
end

local function admit_ahead(queue, lane, job, gates)
  local ahead = require('lib.ahead')
  return ahead.suits_lane(queue, (tenants.of(lane)), lane) and ahead.suits_job(job) and ahead.admit(gates, 1) == 1
end

-- No offer overtakes one that has to wait for a slot.
local has_waiter = false

local function answer(worker, is_ahead, number, id, ticket)
  local job = jobs.find(number) or store.upgrading and require('migrate.jobs').pull(number)
  if not job or job.id ~= id or not job.lane then return answer_for_missing(number, id) end
  local lane, extra = lanes.open(job.lane), job.extra
  local queue, tier = queues.find(lane.queue), tenants.of(lane).tier
  if job.worker then
    -- Otherwise a second copy: it waits to see whether the first one finishes.
    local is_resend = job.worker == worker.id and job.ticket == ticket
    return is_resend and run(job, lane, tier) or { 'keep', RECHECK }
  end
  if extra.expires and extra.expires <= now then
    require('lib.endings').withdraw(number, job, 'expired')
    return { 'cancelled', 'expired' }
  elseif store.upgrading and require('migrate.jobs').is_revoked(job) then
    require('lib.endings').withdraw(number, job, 'revoked')
    return { 'cancelled', 'revoked' }
  end
  local in_force = policies.in_force(queue, lane.task)
  if not in_force or lane.shape ~= in_force.shape then
    return (not in_force or policies.agrees(worker.policy, queue, lane.task)) and { 'file' }
      or { 'later', lane.queue, tier, RECHECK }
  end
  if job.place == lanes.NO_PLACE then return { 'keep', SHORT_WAIT / 10 } end
  if lane.due then lanes.mature(lane) end
  if lanes.is_scheduled(lane, job) then return { 'keep', job.place / 1000 - now } end

  -- It keeps its place, unless a control or the policy has changed since it was refused.
  if
    extra.back_at
    and extra.back_at > now + 2
    and extra.refused_at > (tonumber(records.read(records.meta, 'changed_at')) or 0)
  then
    return { 'keep', extra.back_at - now }
  end

  local gates = gates_of(lane, job)
  if not is_ahead then
    local shut, reason, wait = admission.admit(gates, 1)
    if shut then return refuse(number, job, lane, shut, reason, wait) end
  elseif has_waiter or not admit_ahead(queue, lane, job, gates) then
    has_waiter = true
    return { 'wait' }
  end
  lanes.remove(lane, number, job)
  local back_at = extra.back_at
  if back_at then
    extra.back_at, extra.refusals, extra.refused_at, extra.refused_by = nil, nil, nil, nil
  end
  attempts.begin(worker, ticket, number, job, attempts.occupy(worker, lane, gates, 1, is_ahead))
  job.ahead = is_ahead or nil
  return run(job, lane, tier, back_at)
end

local worker, answers = workers.open(worker_id), {}
if worker and settlements[1] then attempts.settle(worker, settlements) end
if offers[1] then
  local fields = {}
  for index = 1, #offers do
    fields[index] = 'j' .. offers[index][1]
  end
  records.prefetch(records.work, fields)
end
for index, offer in ipairs(offers) do
  answers[index] = worker and answer(worker, index > free, unpack(offer)) or { 'keep', SHORT_WAIT }
end
if states.due[1] then require('lib.agenda').catch_up(8) end
records.commit()
return cmsgpack.pack({ answers, attempts.holds, attempts.pauses })
