-- A job that keeps being there when a worker dies runs alone, so that a further death points at it.
--
-- One worker at a time stops taking work until it is empty. A long task must not idle a worker for good, so it
-- waits for a lease at most, and stays apart for a lease at most. It never has two suspects at once.
--
-- worker.isolation has `queue` and `till` while the worker empties, and `ticket` and `till` while a suspect runs.
local store, states = require('lib.store'), require('lib.gate_states')

local suspects = {}
-- An emptying worker looks this often whether another has taken the suspect.
local RECHECK = 250

function suspects.gate_id(queue_name)
  return 'alone:' .. queue_name
end

function suspects.may_start(worker)
  local isolation = worker.isolation
  if isolation and isolation.ticket then return false end
  return worker.running == 0 or (isolation and isolation.till <= store.now)
end

-- Has the worker empty itself for the queue's suspects, unless it has one or another worker is doing so.
function suspects.volunteer(worker, queue_name)
  local state = states.open(suspects.gate_id(queue_name))
  if worker.isolation or (state.line.volunteer_till or 0) > store.now then return end
  state.line.volunteer_till = store.now + worker.lease
  worker.isolation = { queue = queue_name, till = state.line.volunteer_till }
end

function suspects.start(worker, ticket, queue_name)
  local line = states.open(suspects.gate_id(queue_name)).line
  if line then line.volunteer_till = nil end
  worker.isolation = { ticket = ticket, till = store.now + worker.lease }
end

-- For how many milliseconds the worker is to take no other work, if it is.
function suspects.wait(worker)
  local isolation = worker.isolation
  if isolation.ticket then return isolation.till > store.now and isolation.till - store.now or nil end
  if not states.get(suspects.gate_id(isolation.queue)).line then
    worker.isolation = nil
  elseif not suspects.may_start(worker) then
    return math.min(isolation.till - store.now, RECHECK)
  end
end

return suspects
