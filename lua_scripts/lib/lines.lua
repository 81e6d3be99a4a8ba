-- A lane with waiting jobs stands in exactly one place: ready in its flow, or parked in a gate's line.
-- In both, a tenant's lanes are in the order of their priorities, and then of their first jobs.
--
-- A gate's line orders tenants by a clock that advances by cost over weight. Its record has
--   clock, owner     that clock, and whose timers its visits count among
--   queues           how many of its lanes each queue has
--   common           the other gates that all of its lanes face
--   visit_at, timer  when it is next to be visited, and when the timers say so
--   turn             the lane that it woke last, until that has been tried
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')
local notices, tenants, queues = require('lib.notices'), require('lib.tenants'), require('lib.queues')
local fair, states = require('lib.fair'), require('lib.gate_states')

local call, prefix = redis.call, records.prefix
local PLACE_DIGITS, BAND = 16, 1e12
local lines = {}

local function ready_key(queue_name, tenant)
  return prefix .. 'ready:' .. #queue_name .. ':' .. queue_name .. tenant
end

local function parked_key(gate_id, tenant)
  return prefix .. 'parked:' .. #gate_id .. ':' .. gate_id .. tenant
end

local function line_key(gate_id)
  return prefix .. 'line:' .. gate_id
end

-- Members with equal scores sort as text, so the member starts with the place.
local function add(key, lane)
  lane.rank = string.format('%016d', lane.place)
  call('ZADD', key, lane.priority, lane.rank .. lane.id)
end

local function remove(key, lane)
  call('ZREM', key, lane.rank .. lane.id)
  lane.rank = nil
end

local function first_of(key)
  return call('ZRANGE', key, '0', '0')[1]:sub(PLACE_DIGITS + 1)
end

-- The id of the first of a flow's several ready lanes.
function lines.first_ready(queue, flow)
  return first_of(ready_key(queue.name, flow.member))
end

-- Most flows have one ready lane, and those need no sorted set.
local function make_ready(lane)
  local flow, queue, key = tenants.of(lane), queues.open(lane.queue), ready_key(lane.queue, lane.tenant)
  flow.lanes = flow.lanes + 1
  if flow.lanes == 1 then
    flow.only = lane.id
    if flow.era ~= queue.era then
      flow.era, flow.clock, flow.mark, flow.turn = queue.era, 0, queue.wanted, 0
    end
    fair.join(queue, flow, tenants.load_flow)
    queues.count_ready(queue, flow.tier, 1)
  else
    if flow.only then add(key, require('lib.lanes').open(flow.only)) end
    flow.only = nil
    add(key, lane)
  end
  notices.wake(lane.queue)
end

local function leave_ready(lane)
  local flow, key = tenants.of(lane), ready_key(lane.queue, lane.tenant)
  flow.lanes = flow.lanes - 1
  if flow.lanes == 0 then
    local queue = queues.open(lane.queue)
    flow.only = nil
    fair.leave(queue, flow)
    queues.count_ready(queue, flow.tier, -1)
    return
  end
  remove(key, lane)
  if flow.lanes == 1 then
    flow.only = first_of(key)
    remove(key, require('lib.lanes').open(flow.only))
  end
end

local function leave_gate(lane)
  local id, key = lane.gate, parked_key(lane.gate, lane.tenant)
  local state = states.open(id)
  local line = state.line
  remove(key, lane)
  if call('EXISTS', key) == 0 then call('ZREM', line_key(id), lane.tenant) end
  tenants.count(lane, 'held', -lane.waiting)
  lane.gate, line.queues[lane.queue] = nil, line.queues[lane.queue] > 1 and line.queues[lane.queue] - 1 or nil
  if next(line.queues) then return end
  state.line = nil
  if line.timer < store.NEVER then require('lib.timers').unset(line.owner, 'g' .. id) end
  if line.is_side then queues.set_side(queues.open(lane.queue), id, nil) end
end

function lines.leave(lane)
  local id = lane.gate
  if not id then return leave_ready(lane) end
  leave_gate(lane)
  -- The next lane may need less than this one did.
  states.revisit(id)
end

-- The lane's first job has changed.
function lines.reorder(lane)
  local key = lane.gate and parked_key(lane.gate, lane.tenant) or ready_key(lane.queue, lane.tenant)
  remove(key, lane)
  add(key, lane)
  if lane.gate then states.revisit(lane.gate) end
end

local function position(line, lane, step)
  return line.clock + step + tenants.of(lane).band * BAND
end

local function join_gate(lane, gate, step, others)
  local state, faced = states.open(gate.id), {}
  for _, other in ipairs(others or faced) do
    faced[other.id] = true
  end
  state.line = state.line
    or {
      clock = 0,
      queues = {},
      common = faced,
      visit_at = store.NEVER,
      timer = store.NEVER,
      owner = (gate.group or gate.id:sub(1, 6) ~= 'limit:') and lane.tenant or '',
    }
  local line = state.line
  for id in pairs(line.common) do
    line.common[id] = faced[id]
  end
  -- The clock creeps, so that equal steps keep their order of arrival.
  line.clock, line.queues[lane.queue] = line.clock + 1, (line.queues[lane.queue] or 0) + 1
  lane.gate = gate.id
  tenants.count(lane, 'held', lane.waiting)
  add(parked_key(gate.id, lane.tenant), lane)
  call('ZADD', line_key(gate.id), 'LT', string.format('%d', position(line, lane, step)), lane.tenant)
  return line
end

-- The lane stands `step` behind the gate's clock. `others` are all of the gates that it faces.
function lines.park(lane, gate, step, others)
  lines.leave(lane)
  return join_gate(lane, gate, step, others)
end

-- For a lane that only some workers can run. They look at its queue's sides, so no timer is needed.
function lines.park_aside(lane, gate_id, task)
  lines.park(lane, { id = gate_id }, 0).is_side = true
  queues.set_side(queues.open(lane.queue), gate_id, task)
  notices.wake(lane.queue, 'all')
end

-- The lane has got its first waiting job.
function lines.enter(lane)
  local paused = store.controls > 0 and require('lib.controls').covering('paused', lane.tenant, lane.queue, lane.task)
  if paused then
    join_gate(lane, { id = paused }, 0)
  else
    make_ready(lane)
  end
end

-- The tenant's terms have changed, so its old place in the gate's line no longer fits.
function lines.rejoin(lane)
  call('ZADD', line_key(lane.gate), 'XX', position(states.get(lane.gate).line, lane, 0), lane.tenant)
end

-- The id of the first lane in the gate's line, and its tenant's position.
function lines.first_parked(gate_id)
  local first = call('ZRANGE', line_key(gate_id), '0', '0', 'WITHSCORES')
  return first_of(parked_key(gate_id, first[1])), tonumber(first[2])
end

-- Moves a lane from its gate's line to its flow. Its tenant's other lanes there go `step` further back.
function lines.wake(lane, at, step)
  local id = lane.gate
  local line = states.open(id).line
  line.clock = rules.of(lane.queue).by_time and math.max(line.clock, at) or line.clock + step
  leave_gate(lane)
  lane.woken_at = math.floor(store.now)
  if states.get(id).line then
    call('ZADD', line_key(id), 'XX', string.format('%d', position(line, lane, step)), lane.tenant)
  end
  make_ready(lane)
end

return lines
