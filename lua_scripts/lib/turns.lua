-- Taking turns at gates that cannot admit everyone.
--
-- A lane that is refused, or finds others waiting, parks in the gate's line. An open gate wakes its first lane,
-- and wakes the next once that one has been tried, or has had a moment. No wake-up is owed to any one lane, so none
-- is lost when a lane is cancelled, paused or unserved.
--
-- lane.turn has `passes`, the gates whose lines its first job has been through, and what `lib.starvation` notes.
local store, rules, tenants = require('lib.store'), require('lib.rules'), require('lib.tenants')
local queues, states, admission = require('lib.queues'), require('lib.gate_states'), require('lib.admission')
local lines, lanes, jobs, gates_of =
  require('lib.lines'), require('lib.lanes'), require('lib.jobs'), require('lib.gates').of

local NEVER, NONE = store.NEVER, {}
-- How long an open gate waits for a worker to come for the lane that it woke.
local HANDOVER = 20
local turns = {}

-- In microseconds. A rate is shared by cost over weight, and a cap by worker time over weight.
local function step_at(gate, lane)
  if not rules.of(lane.queue).by_time then return 1000 end
  local flow, window = tenants.of(lane), gate.rate and gate.rate.windows[1]
  local milliseconds = window and gate.cost / window[1] * window[2] or flow.estimate or queues.find(lane.queue).estimate
  return math.max(1000 * milliseconds, 1000) / flow.weight
end

local function opens_at(gate, wait)
  return math.min(store.now + wait, gate.changes_at or NEVER, NEVER)
end

-- The first gate at which others have waited longer than this lane.
function turns.gate_with_line(gates, lane)
  for index = 1, #gates do
    local gate = gates[index]
    if gate.is_scarce and states.get(gate.id).line and not gate.is_kept_for_us then
      if not (lane.turn and lane.turn.passes[gate.id]) then return gate end
    end
  end
end

-- `gate` has refused the lane, or with no reason only has a line.
function turns.hold_back(lane, gates, gate, reason, wait)
  local passes, step = lane.turn and lane.turn.passes or NONE, step_at(gate, lane)
  if gate.kept_out then require('lib.starvation').note_blocked(gate) end
  if reason == 'paused' or reason == 'retry-after' then
    if lane.turn then require('lib.starvation').release(lane) end
  elseif passes[gate.id] or gate.is_kept_for_us then
    step = -1000
    require('lib.starvation').lose_turn(lane, gates, wait)
  end
  for id in pairs(passes) do
    local line = states.get(id).line
    -- If all in that line need this gate too, moving them here one by one would gain nothing.
    if line and line.turn == lane.id and not line.common[gate.id] then states.revisit(id) end
  end
  local line = lines.park(lane, gate, step, gates)
  if line.turn == lane.id then line.turn = nil end
  if not line.turn or line.visit_at == NEVER then
    -- With others in the line, this lane may not be its first.
    local is_alone = line.queues[lane.queue] == 1 and not next(line.queues, next(line.queues))
    if reason and is_alone then
      states.revisit(gate.id, opens_at(gate, wait))
    else
      states.revisit(gate.id)
    end
  end
end

-- The lane has started a job. Where others wait, its next job goes back in line before anyone else is woken.
function turns.pass_on(lane, gates)
  for index = 1, #gates do
    local gate = gates[index]
    if gate.is_scarce and states.get(gate.id).line then
      if lane.head and not lane.gate then lines.park(lane, gate, step_at(gate, lane), gates) end
      states.revisit(gate.id)
    end
  end
end

-- The first in line, unless the gate keeps room for one who is in the line.
local function next_at(id)
  local lane_id, position = lines.first_parked(id)
  local kept = states.get(id).kept and require('lib.starvation').kept_at(id)
  local starving = kept and lanes.find(kept.lane)
  return starving and starving.gate == id and starving or lanes.find(lane_id), position
end

local function is_wanted_elsewhere(line, name, has_free_worker)
  if has_free_worker(name) then return false end
  for other in pairs(line.queues) do
    if other ~= name and has_free_worker(other) then return true end
  end
end

local function visit(id, line, has_free_worker)
  local lane, position = next_at(id)
  local gate, reason, wait = { id = id }, nil, nil
  for _, candidate in ipairs((gates_of(lane, jobs.find(lane.head)))) do
    if candidate.id == id then
      gate, reason, wait = candidate, admission.refusal(candidate, 1)
    end
  end
  line.turn = nil
  if reason and wait ~= admission.IMPOSSIBLE then
    if gate.kept_out then require('lib.starvation').note_blocked(gate) end
    return states.revisit(id, opens_at(gate, wait))
  end

  lanes.open(lane.id).turn = lane.turn or { passes = {} }
  lane.turn.passes[id] = true
  lines.wake(lane, position, step_at(gate, lane))
  if gate.is_scarce and has_free_worker and not is_wanted_elsewhere(line, lane.queue, has_free_worker) then
    line.turn = lane.id
    states.revisit(id, store.now + HANDOVER)
  else
    states.revisit(id)
  end
end

local visited = 0

-- Visits up to `most` of the gates that are due, and returns how many. `has_free_worker(queue)` says where a woken
-- lane could start at once. Without it, an open gate wakes all of its line.
function turns.visit_due(most, has_free_worker)
  local due, count = states.due, 0
  while count < most and due[visited + 1] do
    visited = visited + 1
    local line = states.get(due[visited]).line
    if line and line.visit_at <= store.now then
      if line.is_side then
        line.visit_at = NEVER
      else
        visit(due[visited], line, has_free_worker)
      end
      count = count + 1
    end
  end
  return count
end

return turns
