-- A job whose gates are never open together would starve. So once it has lost a turn, its gates keep room for it.
--
-- A gate keeps room for one job, and the job that has starved longest has the first claim to all of its gates.
-- The room is kept only for a while, which doubles until it is enough. Afterwards a gate rests, for long enough
-- that it lost under a tenth of its throughput.
--
-- kept: lane, since (when the job first lost a turn), cost, part (of the gate), from, due (when the job is
--       expected), patience, till, blocked_at (when it first kept another task out)
local store, states = require('lib.store'), require('lib.gate_states')

local min, max = math.min, math.max
local FIRST_PATIENCE, REST = 1000, 12
local starvation = {}

local function end_keeping(id)
  local state = states.open(id)
  local kept = state.kept
  if kept.blocked_at then
    local ended = min(store.now, kept.till)
    state.rest = max(state.rest or 0, ended) + REST * kept.part * (ended - kept.blocked_at)
  end
  state.kept = nil
  states.revisit(id)
end

-- The room that the gate keeps now, if any.
function starvation.kept_at(id)
  local kept = states.get(id).kept
  return kept and kept.from <= store.now and store.now < kept.till and kept or nil
end

function starvation.release(lane)
  for id in pairs(lane.turn and lane.turn.claims or {}) do
    local kept = states.get(id).kept
    if kept and kept.lane == lane.id then end_keeping(id) end
  end
end

function starvation.note_blocked(gate)
  if gate.kept_out then states.open(gate.id).kept.blocked_at = gate.kept.blocked_at or store.now end
end

local function part_of(gate)
  if gate.cap then return 1 / gate.cap end
  local least = gate.rate.burst or store.NEVER
  for _, window in ipairs(gate.rate.windows) do
    least = min(least, window[1])
  end
  return min(gate.cost / least, 1)
end

-- The lane had its turn at a gate, and was refused there all the same. That gate opens in `wait` milliseconds.
function starvation.lose_turn(lane, gates, wait)
  local turn, now, scarce = lane.turn, store.now, {}
  turn.since = turn.since or now
  for _, gate in ipairs(gates) do
    local kept = states.get(gate.id).kept
    if kept and kept.till > now and kept.since <= turn.since then return end
    if gate.is_scarce then scarce[#scarce + 1] = gate end
  end

  local from = now
  for _, gate in ipairs(scarce) do
    if states.get(gate.id).kept then end_keeping(gate.id) end
    from = max(from, states.get(gate.id).rest or 0)
  end
  turn.patience = max(2 * (turn.patience or 0), FIRST_PATIENCE)
  turn.claims = {}
  local due = max(from, wait < store.NEVER and now + wait or 0)
  for _, gate in ipairs(scarce) do
    local till = due + turn.patience
    turn.claims[gate.id], states.open(gate.id).kept =
      true, {
        lane = lane.id,
        since = turn.since,
        cost = gate.cost,
        part = part_of(gate),
        from = from,
        due = due,
        patience = turn.patience,
        till = till,
        lapses_at = till + REST * (till - from),
      }
  end
end

return starvation
