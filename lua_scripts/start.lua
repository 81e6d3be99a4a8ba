#!lua flags=allow-oom
-- Settles a worker's finished attempts, then admits messages that it took from the broker.
-- A refusal books nothing. A resend gets the same answers, and charges nothing twice.
--
-- request: { worker, its policy, longest countdown, offers, settlements }
--   offers  { job, task id, ticket }
-- Returns { answers, holds, pauses }. An answer is one of
--   { 'run', queue, tenant, tier, admitted at }
--   { 'later', queue, tier, countdown }   publish it again
--   { 'keep', countdown }                 offer it again, without publishing
--   { 'file' }, { 'cancelled' }, { 'duplicate' }
--@include attempts
--@include turns

local worker, own_policy, longest, offers, settlements = unpack(request)

-- A task that is back in its place and finds the gate about to open does not go round again.
local SHORT_WAIT = 250
local RECHECK = 1000

local changed = tonumber(call('HGET', KEYS[1], 'changed')) or 0

-- The time between the returns of tasks that one gate refused.
local function spacing_at(gate, reason, lane)
  if reason == 'concurrency' then
    local flow, queue = flow_of(lane)
    return max(flow.estimate or queue.estimate, 20) / gate.cap
  end
  local spacing = 0
  for _, window in ipairs(gate.rate and gate.rate.windows or NONE) do
    -- Only the windows that are shut set the pace.
    if not (gate.after or NONE)[window[3]] then spacing = max(spacing, window[2] * 1.015 / window[1]) end
  end
  return spacing
end

local function countdown_for(number, job, lane, gate, reason, wait)
  -- Tasks with no place within the longest countdown are spread over its second half.
  local far = longest * (0.5 + number % 101 / 200)
  if reason == 'paused' or wait == IMPOSSIBLE then return far end
  if reason == 'concurrency' then wait = min(25 * 2 ^ job.refusals, RECHECK) end
  local state, spacing = change_gate(gate.id), spacing_at(gate, reason, lane)
  local is_new_pace = reason ~= 'concurrency' and state.spacing ~= spacing
  local place = max(not is_new_pace and state.tail or 0, instant + wait)
  if place - instant > longest then return far end
  state.tail, state.spacing = place + spacing * (reason == 'concurrency' and 1 or gate.cost or 1), spacing
  return place - instant
end

local function refuse(number, job, lane, gate, reason, wait)
  if job.back_at and wait <= SHORT_WAIT and job.back_at <= instant + SHORT_WAIT then return { 'keep', wait } end
  local by = encode(reason, gate.id, gate.rate, gate.cap)
  -- What changed is not what holds it.
  if job.back_at and job.back_at > instant + SHORT_WAIT and job.refused_by == by then
    return { 'keep', job.back_at - instant }
  end
  if job.state == 'waiting' and is_runnable(job, lane) then count(lane, 'runnable', -1) end
  job.refusals = min((job.refusals or 0) + 1, 10)
  local countdown = countdown_for(number, job, lane, gate, reason, wait)
  job.back_at, job.refused_at, job.refused_by = instant + countdown, instant, by
  put(jobs, number, job)
  report_hold(lane, gate, reason, countdown)
  return { 'later', lane.queue, terms_of(lane.tenant).name, countdown }
end

local function answer_for_missing(number, id)
  -- The mark outlives this answer only for the sake of a resend.
  local withdrawn = call('PEXPIRE', prefix .. 'withdrawn:' .. number, '900000') == 1
  if withdrawn or call('EXISTS', prefix .. 'revoked:id:' .. id) == 1 then
    return { 'cancelled' }
  end
  local done = call('GET', prefix .. 'done:' .. id)
  if not done or decode(done)[5] ~= number then return { 'file' } end
  return { decode(done)[1] == 'CANCELLED' and 'cancelled' or 'duplicate' }
end

local function answer(number, id, ticket)
  local job = fetch(jobs, number)
  if not job or job.id ~= id or job.state == 'ended' then return answer_for_missing(number, id) end
  local lane = fetch(lanes, job.lane)
  local run = { 'run', lane.queue, lane.tenant, terms_of(lane.tenant).name, job.started or instant }
  if job.state == 'running' then
    -- Otherwise a second copy: it waits to see whether the first one finishes.
    return job.worker == worker and job.ticket == ticket and run or { 'keep', RECHECK }
  end
  if job.expires and job.expires <= now then
    take(number, job, lane)
    cancel(number, job, lane, 'expired')
    return { 'cancelled', 'expired' }
  end
  local task = task_policy(lane.task)
  if lane.shape ~= task.shape then
    if (task.known or NONE)[own_policy] == (task.shape or '') then return { 'file' } end
    return { 'later', lane.queue, run[4], RECHECK }
  end

  -- It keeps its place, unless a control or the policy has changed since it was refused.
  if job.back_at and job.back_at > instant + 2 and job.refused_at > changed then
    return { 'keep', job.back_at - instant }
  end

  local gates = gates_of(lane, job)
  local shut, reason, wait = admit(gates)
  if shut then return refuse(number, job, lane, shut, reason, wait) end
  take(number, job, lane)
  job.back_at, job.refusals, job.refused_at, job.refused_by = nil, nil, nil, nil
  begin(worker, ticket, number, job, lane, gates)
  return run
end

settle(worker, settlements)
local answers = {}
local registered = call('HEXISTS', prefix .. 'held:' .. worker, 'serial') == 1
for index, offer in ipairs(offers) do
  answers[index] = registered and answer(offer[1], offer[2], offer[3]) or { 'keep', SHORT_WAIT }
end
visit_all_due(8)
commit()
return encode({ answers, holds, pauses })
