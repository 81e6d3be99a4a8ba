-- Taking turns at a gate that cannot admit everyone.
--
-- A refused lane parks in the gate's line. While the gate is open and has a line it stays due,
-- and each visit wakes one more lane. No wake-up is owed to any one lane, so none can be lost.
--@include gates

-- How long an open gate waits for another queue's worker to come for the lane it woke.
local HANDOVER = 20
local PATIENCE, MOST_PATIENCE = 1000, 600000

local function first_score(key)
  return tonumber(call('ZRANGE', key, '0', '0', 'WITHSCORES')[2]) or NEVER
end

local function is_scarce(gate)
  return gate.rate or gate.cap
end

-- The gates of a job, by default the lane's first, with the room that they keep for one that lost its turn earlier.
local function gates_for_turn(lane, job)
  local gates = gates_of(lane, job or fetch(jobs, lane.head))
  for _, gate in ipairs(gates) do
    local reserved = is_scarce(gate) and state_of(gate.id).reserved
    if reserved and reserved.till > now and reserved.job ~= lane.head and reserved.since <= (lane.lost_at or NEVER) then
      gate.reserved = reserved
    end
  end
  return gates
end

-- A rate is shared by cost over weight, and a cap by worker time over weight.
local function step_at(gate, lane)
  if not by_time then return 1 end
  local flow, queue = flow_of(lane)
  local window = gate.rate and gate.rate.windows[1]
  local milliseconds = window and gate.cost / window[1] * window[2] or flow.estimate or queue.estimate
  return milliseconds / terms_of(lane.tenant).weight
end

-- The first gate where others have waited longer than this lane.
local function gate_with_line(gates, lane)
  for _, gate in ipairs(gates) do
    if is_scarce(gate) and state_of(gate.id).clock and not (lane.passes or NONE)[gate.id] then return gate end
  end
end

-- A job whose gates are never open together would starve. So once it has lost a turn, the gates
-- it has waited at keep room for it, for twice as long each time. The first to lose a turn has the first claim.
local function reserve(lane, gates, wait)
  lane.lost_turns, lane.lost_at = (lane.lost_turns or 0) + 1, lane.lost_at or instant
  local at = wait < NEVER and now + wait or now
  local till = at + min(PATIENCE * 2 ^ (lane.lost_turns - 1), MOST_PATIENCE)
  for _, gate in ipairs(gates) do
    if lane.passes[gate.id] and is_scarce(gate) and not gate.reserved then
      local state = change_gate(gate.id)
      state.reserved = { job = lane.head, since = lane.lost_at, cost = gate.cost, at = at, till = till }
    end
  end
end

local function hold_back(lane, gates, gate, reason, wait)
  local step = step_at(gate, lane)
  if reason == 'paused' or reason == 'retry-after' then unreserve(lane) end
  if (lane.passes or NONE)[gate.id] then
    step = 0
    if reason == 'rate-limit' or reason == 'concurrency' then
      reserve(lane, gates, wait)
      if not gate.reserved then step = -1 end
    end
  end
  park(lane, gate.id, step, min(instant + wait, gate.changes_at or NEVER))
end

local function visit(gate_id, served, is_full)
  local line = 'gate:' .. gate_id
  local tenant, score = head_of(line)
  local lane, gate, reason, wait = first_lane(line, tenant), { id = gate_id }, nil, nil
  for _, candidate in ipairs(gates_for_turn(lane)) do
    if candidate.id == gate_id then
      gate, reason, wait = candidate, refusal(candidate)
    end
  end
  if reason and wait ~= IMPOSSIBLE then
    arm(gate_id, min(instant + wait, gate.changes_at or NEVER), 'XX')
    if wait < NEVER or gate.changes_at then rouse(lane.queue) end
    return
  end

  -- A worker with no slot wakes lanes only for the sake of other queues.
  if is_full and served[state_of(gate_id).queue] then return arm(gate_id, now, 'XX') end

  local state, tenant_band = change_gate(gate_id), band(terms_of(lane.tenant))
  state.clock = by_time and max(state.clock, score) or state.clock + 1
  call('ZADD', prefix .. 'line:' .. line, state.clock + step_at(gate, lane) + tenant_band, lane.tenant)
  leave(lane)
  lane.passes = lane.passes or {}
  lane.passes[gate_id] = true
  make_ready(lane)
  if is_scarce(gate) and not served[lane.queue] and call('EXISTS', prefix .. 'idle:' .. lane.queue) == 1 then
    arm(gate_id, now + HANDOVER, 'XX')
  end
end

-- Visits up to `most` due gates, and returns how many. `served` has the caller's queues as keys.
local function visit_due(most, served, is_full)
  if not timers_may_be_due then return 0 end
  local due = call('ZRANGE', TIMERS, '-inf', now, 'BYSCORE', 'LIMIT', '0', most)
  timers_may_be_due = #due == most
  for _, gate_id in ipairs(due) do visit(gate_id, served, is_full) end
  return #due
end

-- For a script that is not a claim: goes on waking lanes until it has roused a worker for each open gate.
local function visit_all_due(most)
  repeat
    local visited = visit_due(min(most, 20), NONE)
    most = most - visited
  until visited == 0 or most <= 0
end

local function promote(number, if_alone)
  local job = fetch(jobs, number)
  local lane = fetch(lanes, job.lane)
  if if_alone and lane.scheduled > 1 then return end
  take(number, job, lane)
  make_waiting(number, job, lane)
end

-- Moves up to `most` jobs whose countdown is over into their lanes, and returns how many.
local function promote_due(queue_name, most)
  if total((fetch(queues, queue_name) or NONE).tiers, 'scheduled') == 0 then return 0 end
  local key = prefix .. 'scheduled:' .. queue_name
  local due = call('ZRANGE', key, '-inf', now, 'BYSCORE', 'LIMIT', '0', most)
  for _, number in ipairs(due) do promote(number) end
  if #due == most then
    -- A job that comes due just after another tenant's flood does not wait for all of that to be moved.
    for _, number in ipairs(call('ZRANGE', key, now, '-inf', 'BYSCORE', 'REV', 'LIMIT', '0', '16')) do
      promote(number, true)
    end
  end
  return #due
end
