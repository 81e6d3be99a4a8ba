-- What each gate remembers.
--
-- windows, ends  each rate window's state, and when all are empty again
-- slots          how many of a concurrency limit's slots are in use
-- hold           until when a RetryAfter shuts it
-- line           if lanes wait at it; see `lib.lines`
-- kept, rest     room that it keeps for a starving job, and until when it keeps none; see `lib.starvation`
-- pace           for the broker backlog: when the last task that it refused comes back
local records, store, lapses = require('lib.records'), require('lib.store'), require('lib.lapses')

local states = {}
local known, changed = {}, {}

-- The ids of gates whose lines are to be visited now.
states.due = {}

-- A group is often a secret, so keys hold only its digest.
function states.limit_id(name, group)
  return 'limit:' .. name .. ':' .. (group and redis.sha1hex(group):sub(1, 24) or '')
end

function states.get(id)
  local state = known[id]
  if not state then
    local packed, windows, ends, slots, hold, line, kept, rest, pace = lapses.get('g' .. id)
    if packed then
      windows, ends, slots, hold, line, kept, rest, pace = cmsgpack.unpack(packed)
    end
    state = {
      windows = windows,
      ends = ends,
      slots = slots,
      hold = hold,
      line = line,
      kept = kept,
      rest = rest,
      pace = pace,
    }
    known[id] = state
    if store.upgrading then require('migrate.gates').read(id, state) end
  end
  return state
end

function states.open(id)
  changed[id] = true
  return known[id] or states.get(id)
end

-- Has the gate's line, if there is one, visited at `at`; by default now.
function states.revisit(id, at)
  local line = states.get(id).line
  if not line then return end
  changed[id], line.visit_at = true, at or store.now
  if not at then states.due[#states.due + 1] = id end
end

local function set_timer(id, line)
  local timers = require('lib.timers')
  if line.visit_at < store.NEVER then
    timers.set(line.owner, 'g' .. id, line.visit_at)
    for queue in pairs(line.queues) do
      require('lib.notices').wake(queue)
    end
  elseif line.timer < store.NEVER then
    timers.unset(line.owner, 'g' .. id)
  end
  line.timer = line.visit_at
end

records.before_commit(function()
  for id in pairs(changed) do
    local state = known[id]
    if store.upgrading then require('migrate.gates').write(id, state) end
    if state.line and state.line.visit_at ~= state.line.timer then set_timer(id, state.line) end
    local lapses_at = (state.slots or state.line) and store.NEVER
      or math.max(
        state.ends or 0,
        state.hold or 0,
        state.rest or 0,
        state.kept and state.kept.lapses_at or 0,
        state.pace and state.pace.tail or 0
      )
    lapses.put(
      'g' .. id,
      lapses_at,
      cmsgpack.pack(state.windows, state.ends, state.slots, state.hold, state.line, state.kept, state.rest, state.pace)
    )
  end
end)

return states
