#!lua flags=allow-oom
-- Settles a worker's finished attempts, then fills its free slots in fair order.
-- A resend gets the same attempts back, and charges nothing twice.
--
-- request: { worker, its policy, serial, free slots, queues, settlements }
--   queues  { name, clock, stride }: how the worker shares itself between its queues
-- Returns { claims, wait, holds, pauses, has endings }, then each claim's message.
--   claims  { job, ticket, queue, tenant, tier, admitted at, weight, needs refiling }
--   wait    milliseconds until there may be more to do; false if the worker is not registered
--@include attempts
--@include turns

local worker, own_policy, serial, slots, served, settlements = unpack(request)

-- These keep one call to a few milliseconds.
local MOST_STEPS, MOST_BYTES, VISITS_A_PICK = 60, 1048576, 8
-- How often a job that costs more than a lowered limit allows is looked at again.
local FIRST_RECHECK, LONGEST_RECHECK = 5000, 300000
local TURN = 2

local held_key = prefix .. 'held:' .. worker
local reply, claims, steps, bytes = { false }, {}, 0, 0
local serves = {}
for _, entry in ipairs(served) do serves[entry[1]] = true end

local function deliver(number, job, lane)
  local terms, message = terms_of(lane.tenant), call('HGET', prefix .. 'messages', number)
  local stale = lane.shape ~= task_policy(lane.task).shape
  claims[#claims + 1] = { number, job.ticket, lane.queue, lane.tenant, terms.name, job.started, terms.weight, stale }
  reply[#claims + 1], bytes = message, bytes + #message
end

-- Whether this worker files the task's jobs as the policy in force does.
local function is_expert(task)
  return (task.known or NONE)[own_policy] == (task.shape or '')
end

-- Lanes that some worker could not run stand in a side line for their task.
local function next_in(name, queue)
  local line = ready_line(name)
  local tenant, score = head_of(line)
  for task in pairs(queue.sides or NONE) do
    if is_expert(task_policy(task)) then
      local side_tenant, side_score = head_of(ready_line(name, task))
      if not tenant or side_score <= score then
        line, tenant, score = ready_line(name, task), side_tenant, side_score
      end
    end
  end
  return line, tenant, score
end

local function pick()
  local best, best_line, best_tenant, best_rank
  for _, entry in ipairs(served) do
    local queue = fetch(queues, entry[1])
    if queue and queue.rivals > 0 then
      local line, tenant, score = next_in(entry[1], queue)
      local rank = tenant and not by_time and math.floor(score / 1e12 + 0.5) or 0
      if tenant and (not best or rank < best_rank or (rank == best_rank and entry[2] < best[2])) then
        best, best_line, best_tenant, best_rank = entry, line, tenant, rank
      end
    end
  end
  return best and first_lane(best_line, best_tenant), best
end

local function hand_out(lane, gates, estimate)
  local number = lane.head
  local job = fetch(jobs, number)
  take(number, job, lane)
  job.estimate = estimate
  begin(worker, serial .. '.' .. #claims, number, job, lane, gates)
  deliver(number, job, lane)
end

local function try_gates(lane, job)
  local gates = gates_for_turn(lane)
  local lined = gate_with_line(gates, lane)
  local shut, reason, wait = (lined and worst_refusal or admit)(gates)
  if wait == IMPOSSIBLE then
    local number = lane.head
    take(number, job, lane)
    job.too_costly, job.recheck = shut.name, min((job.recheck or FIRST_RECHECK / 2) * 2, LONGEST_RECHECK)
    make_scheduled(number, job, lane, now + job.recheck)
  elseif shut then
    report_hold(lane, shut, reason, wait)
    hold_back(lane, gates, shut, reason, wait)
  elseif lined then
    hold_back(lane, gates, lined, nil, 0)
  else
    hand_out(lane, gates, charge_turn(lane))
    -- Where others wait, the lane's next job goes back in line before anyone else is woken.
    for _, gate in ipairs(gates) do
      if is_scarce(gate) and state_of(gate.id).clock then
        if lane.line and not lane.gate then park(lane, gate.id, step_at(gate, lane), now) end
        arm(gate.id, now, 'XX')
      end
    end
    return true
  end
end

-- Starts the lane's first job, or moves the lane or the job out of the way.
local function try(lane)
  local number, task = lane.head, task_policy(lane.task)
  local job, stale = fetch(jobs, number), lane.shape ~= task.shape
  if job.expires and job.expires <= now then
    take(number, job, lane)
    cancel(number, job, lane, 'expired')
  elseif not (task.known or NONE)[own_policy] or (stale and not is_expert(task)) then
    leave(lane)
    lane.side = lane.task
    make_ready(lane)
  elseif stale then
    hand_out(lane, NONE)
  else
    return try_gates(lane, job)
  end
end

-- Among many tenants, changing from one to the next costs more than a tiny task takes. So a turn is
-- as many tasks as fit in TURN milliseconds, while that stays a small part of one round of the tenants.
local function take_turn(lane, entry)
  local flow, queue = flow_of(lane)
  local length = by_time and flow.ready == 1 and min(TURN / (flow.estimate or queue.estimate), queue.rivals / 8) or 1
  local last = min(#claims + length, slots)
  repeat
    local started = try(lane)
    entry[2], steps = entry[2] + (started and entry[3] or 0), steps + 1
  until not started or #claims + 1 > last or not lane.line or lane.gate or bytes >= MOST_BYTES
end

-- Returns whether it ran out of work, rather than of slots or steps.
local function fill()
  while #claims < slots and steps < MOST_STEPS and bytes < MOST_BYTES do
    local visited = visit_due(VISITS_A_PICK, serves)
    local lane, entry = pick()
    if not lane and visited == 0 then return true end
    if lane then take_turn(lane, entry) end
    steps = steps + visited
  end
  visit_due(VISITS_A_PICK, serves, true)
end

local function replay()
  local number = call('HGET', held_key, serial .. '.' .. #claims)
  if not number then return end
  local job = fetch(jobs, number)
  deliver(number, job, fetch(lanes, job.lane))
  return replay()
end

local function fall_asleep()
  local next_timer, sleepers = first_score(TIMERS), 0
  for name in pairs(serves) do
    if total((fetch(queues, name) or NONE).tiers, 'scheduled') > 0 then
      next_timer = min(next_timer, first_score(prefix .. 'scheduled:' .. name))
    end
    call('ZADD', prefix .. 'idle:' .. name, 'NX', now, worker)
    sleepers = max(sleepers, call('ZCARD', prefix .. 'idle:' .. name))
    if roused[name] == 'one' then roused[name] = nil end
  end
  -- Every idle worker knows the next timer. Those that came for nothing hang back, so that a big fleet is no herd.
  return max(next_timer - instant, #claims == 0 and 2 * (sleepers - 1) or 0)
end

-- This worker can take no more, so a sleeper must watch its queues.
local function hand_on()
  for name in pairs(serves) do
    call('ZREM', prefix .. 'idle:' .. name, worker)
    rouse(name, (fetch(queues, name) or NONE).sides and 'all')
  end
end

settle(worker, settlements)
local promoted, has_endings = 0, false
for name in pairs(serves) do
  if promoted < MOST_STEPS then promoted = promoted + promote_due(name, MOST_STEPS - promoted) end
end

local last_serial, wait = tonumber(call('HGET', held_key, 'serial')), NEVER
if slots > 0 and not last_serial then
  wait = false
elseif slots > 0 and serial <= last_serial then
  replay()
  wait = 0
else
  if slots > 0 then defer('HSET', held_key, 'serial', serial) end
  if fill() then
    wait = fall_asleep()
  elseif #claims < slots then
    wait = 0
  else
    hand_on()
  end
  if promoted == MOST_STEPS then wait = 0 end
end

for name in pairs(serves) do has_endings = has_endings or (fetch(queues, name) or NONE).endings ~= nil end
commit()
reply[1] = encode({ claims, wait, holds, pauses, has_endings })
return reply
