-- A line orders tenants by a clock, and each tenant's lanes by their first job.
-- A lane with waiting jobs stands in exactly one: its queue's ready line, or a gate's.
--@include counts
--@include admit

local TIMERS = prefix .. 'timers'

local function ready_line(queue, side)
  return 'ready:' .. #queue .. ':' .. queue .. (side or '')
end

local function lanes_key(line, tenant)
  return prefix .. 'lanes:' .. #tenant .. ':' .. tenant .. line
end

local function order_of(lane)
  return lane.priority * 9e14 + lane.place
end

-- A whole number, because Redis is several times slower to sort a short set by fractions.
local function score_of(tenant, flow)
  return math.floor(flow.clock * (by_time and 1000 or 2)) + band(terms_of(tenant))
end

-- Lanes whose first job has changed, and flows whose clock or band has. They move when a line is next read.
local moved_lanes, moved_flows = {}, {}

local function update_lines()
  for lane in pairs(moved_lanes) do
    if lane.line then call('ZADD', lanes_key(lane.line, lane.tenant), order_of(lane), lane.id) end
    moved_lanes[lane] = nil
  end
  for flow, owner in pairs(moved_flows) do
    if flow.ready > 0 then
      local score = score_of(owner.tenant, flow)
      call('ZADD', prefix .. 'line:' .. ready_line(owner.queue), 'XX', score, owner.tenant)
      for side in pairs(fetch(queues, owner.queue).sides or NONE) do
        call('ZADD', prefix .. 'line:' .. ready_line(owner.queue, side), 'XX', score, owner.tenant)
      end
    end
    moved_flows[flow] = nil
  end
end

-- The line's first tenant and its score.
local function head_of(line)
  update_lines()
  local first = call('ZRANGE', prefix .. 'line:' .. line, '0', '0', 'WITHSCORES')
  return first[1], tonumber(first[2])
end

local function first_lane(line, tenant)
  return fetch(lanes, call('ZRANGE', lanes_key(line, tenant), '0', '0')[1])
end

-- Queues with news for a sleeping worker; 'all' if only some workers can use it.
local roused = {}

local function rouse(queue, how)
  roused[queue] = roused[queue] == 'all' and 'all' or how or 'one'
end

local timers_may_be_due = true

local function arm(gate_id, at, condition)
  if at <= now then timers_may_be_due = true end
  call('ZADD', TIMERS, condition, min(ceil(at), NEVER), gate_id)
end

local function join(lane, line, score)
  lane.line = line
  call('ZADD', lanes_key(line, lane.tenant), order_of(lane), lane.id)
  call('ZADD', prefix .. 'line:' .. line, 'LT', score, lane.tenant)
end

local function count_side(queue, task, change)
  local sides = queue.sides or {}
  local size = (sides[task] or 0) + change
  sides[task] = size > 0 and size or nil
  queue.sides = next(sides) and sides or nil
end

local function leave(lane)
  local line, flow, queue = lane.line, flow_of(lane)
  local key = lanes_key(line, lane.tenant)
  call('ZREM', key, lane.id)
  if call('EXISTS', key) == 0 then call('ZREM', prefix .. 'line:' .. line, lane.tenant) end
  if not lane.gate then
    count(lane, 'runnable', -lane.runnable)
    if lane.side then count_side(queue, lane.side, -1) end
    flow.ready = flow.ready - 1
    if flow.ready == 0 then
      queue.rivals = queue.rivals - 1
      queue.weight = queue.rivals > 0 and queue.weight - flow.weight or 0
    end
  elseif call('EXISTS', prefix .. 'line:' .. line) == 0 then
    change_gate(lane.gate).clock = nil
    call('ZREM', TIMERS, lane.gate)
  else
    -- The next lane may need less than this one did.
    arm(lane.gate, now, 'XX')
  end
  lane.line, lane.gate = nil, nil
end

local function make_ready(lane)
  local flow, queue = flow_of(lane)
  if flow.ready == 0 then
    if queue.rivals <= 1 then queue.quiet = now end
    -- A tenant banks nothing while it is away.
    flow.clock = max(flow.clock, by_time and queue.clock or queue.clock - 0.5)
    flow.weight = terms_of(lane.tenant).weight
    queue.rivals, queue.weight = queue.rivals + 1, queue.weight + flow.weight
  end
  flow.ready = flow.ready + 1
  if lane.side then count_side(queue, lane.side, 1) end
  count(lane, 'runnable', lane.waiting)
  join(lane, ready_line(lane.queue, lane.side), score_of(lane.tenant, flow))
  rouse(lane.queue, lane.side and 'all')
end

-- The lane stands `step` behind the gate's clock, and the gate is looked at again at `at`.
local function park(lane, gate_id, step, at)
  if lane.line then leave(lane) end
  local state = change_gate(gate_id)
  -- The clock creeps, so that equal steps keep their order of arrival.
  state.clock, state.queue = (state.clock or 0) + 1e-6, (not state.clock or state.queue == lane.queue) and lane.queue
  flow_of(lane)
  lane.gate = gate_id
  join(lane, 'gate:' .. gate_id, state.clock + step + band(terms_of(lane.tenant)))
  arm(gate_id, at, 'LT')
end

-- Gives up the room that gates keep for the lane's first job.
local function unreserve(lane)
  for gate_id in pairs(lane.lost_turns and lane.passes or NONE) do
    if (state_of(gate_id).reserved or NONE).job == lane.head then
      change_gate(gate_id).reserved = nil
      arm(gate_id, now, 'XX')
    end
  end
  lane.lost_turns, lane.lost_at = nil, nil
end

local function pausing_gate(lane)
  if terms_of(lane.tenant).paused then return 'tenant:' .. lane.tenant end
  if control('queue', lane.queue).paused then return 'queue:' .. lane.queue end
  if control('task', lane.task).paused then return 'task:' .. lane.task end
end

-- Brings what a tenant already has in Redis under its current terms.
local function apply_terms(id)
  known_terms[id] = nil
  local tenant, tier = fetch(tenants, id), terms_of(id).name
  if not tenant then return end
  put(tenants, id, tenant)
  for name, flow in pairs(tenant.flows) do
    local queue = change_queue(name)
    local from, to = tier_counts(queue, flow.tier), tier_counts(queue, tier)
    for field in pairs(new_counts()) do
      from[field] = from[field] - flow[field]
      to[field] = to[field] + flow[field]
    end
    flow.tier, moved_flows[flow] = tier, { tenant = id, queue = name }
    rouse(name)
  end
  -- A tenant's lanes mostly wait at the same few shared gates, so its oldest ones lead to those.
  for _, lane_id in ipairs(call('ZRANGE', prefix .. 'ages:tenant:' .. id, '0', '7')) do
    local lane = fetch(lanes, lane_id)
    if lane.gate then
      call('ZADD', prefix .. 'line:' .. lane.line, 'XX', state_of(lane.gate).clock + band(terms_of(id)), id)
    end
  end
  arm('tenant:' .. id, now, 'XX')
end
