-- Which jobs a worker may claim before it has slots for them, so that many short tasks share one call.
-- Such a job starts up to LATEST milliseconds after its claim, or comes back unstarted. Neither may do any harm.
local store = require('lib.store')

-- In milliseconds. `worker/occupancy.py` has LATEST too.
local SHORT, LATEST, MINUTE = 5, 50, 60000
-- With less, changing between tenants would cost more than their tasks.
local LEAST_PART = 1 / 4
local ahead = { LATEST = LATEST }

-- A lane that a gate has held lately needs all that the gate allows.
function ahead.suits_lane(queue, flow, lane)
  return (flow.estimate or queue.estimate) < SHORT
    and not (lane.kind == 'alone' or lane.held > 0 or lane.turn or queue.sides or store.upgrading)
    and not (lane.woken_at and store.now - lane.woken_at < MINUTE)
    and not (queue.limits and queue.limits.pause_on_error)
end

-- If the worker dies, the job spends a delivery though it never started.
function ahead.suits_job(job)
  local extra = job.extra
  return job.deliveries > 1
    and not (extra.costs or extra.expires or extra.body or extra.deaths or (extra.key and extra.key.merges))
end

-- How much of the worker's pool the flow's jobs may fill. Any of them may turn out long, and keep its slot.
function ahead.part_of_pool(group, queue, flow)
  local part = flow.weight / queue.weight
  if group then part = part * queue.shares[group.id].weight / group.weight end
  return math.min(math.max(part, LEAST_PART), 1)
end

-- `count` of the lane's jobs, which were claimed at `at`, have come back unstarted.
function ahead.refund(lane, job, count, at)
  for _, gate in ipairs((require('lib.gates').of(lane, job))) do
    gate.delay = LATEST
    if gate.rate and gate.rate.algorithm == 'sliding' then require('lib.corrections')(gate, -count * gate.cost, at) end
  end
end

local function has_spare_rate(gate)
  local rate = gate.rate
  for index = 1, #rate.windows do
    local _, period, name = unpack(rate.windows[index])
    if name == 'month' or period > MINUTE then return false end
  end
  return rate.algorithm == 'sliding'
end

-- Admits up to `count` jobs into the first quarter of each gate, where they keep nobody out. Returns how many.
function ahead.admit(gates, count)
  local spare = {}
  for index = 1, #gates do
    local gate = gates[index]
    if gate.kept or (gate.rate and not has_spare_rate(gate)) then return 0 end
    if gate.cap then count = math.min(count, math.floor(gate.cap / 4) - gate.running) end
    spare[index] = setmetatable({ part = 1 / 4, delay = LATEST }, { __index = gate })
  end
  return count > 0 and not require('lib.admission').admit(spare, count) and count or 0
end

return ahead
