-- What is due: gates to visit, countdowns that are over, and jobs that have expired.
local store, timers, states = require('lib.store'), require('lib.timers'), require('lib.gate_states')

local agenda, handlers = {}, {}

function handlers.g(gate_id)
  local line = states.get(gate_id).line
  if line then line.timer = store.NEVER end
  states.revisit(gate_id)
end

function handlers.l(lane_id)
  require('lib.lanes').mature(require('lib.lanes').open(lane_id))
end

function handlers.x(number)
  local job = require('lib.jobs').find(number)
  if job.lane and not job.worker then require('lib.endings').withdraw(number, job, 'expired') end
end

local function handle(entries)
  for _, entry in ipairs(entries) do
    handlers[entry:sub(1, 1)](entry:sub(2))
  end
  return #entries
end

-- Each of these deals with about `most` timers, and returns how many. Gates only become due.
function agenda.run(most)
  return store.next_timer <= store.now and handle(timers.take(most)) or 0
end

function agenda.run_own(tenant, most)
  return store.next_timer <= store.now and handle(timers.take_own(tenant, most, {})) or 0
end

-- For a script that is not a claim: goes on until it has woken a worker for whatever can start.
function agenda.catch_up(most, wake_all)
  agenda.run(most)
  if not states.due[1] then return end
  require('lib.turns').visit_due(most, not wake_all and require('lib.queues').has_idle_worker or nil)
end

return agenda
