#!lua flags=allow-oom
-- Asks a preemptible task to step aside, if a tenant under its share has waited for long with no slot free.
--
-- A slot moves only if the tenant that gives it up keeps at least as many for its weight as the other then has, or
-- if the other has none. So shares settle, and nothing moves back and forth. A tenant's last slot moves only once
-- its task has run for a time that doubles with each preemption.
--
-- request: { worker, the queues in which it runs preemptible tasks }
-- Returns the milliseconds after which to look again.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')
local workers, tenants, queues = require('lib.workers'), require('lib.tenants'), require('lib.queues')
local preemption = require('lib.preemption')

local LOOK_EVERY, MOST_QUEUES, MOST_FLOWS, MOST_JOBS, TIMERS_A_LOOK = 250, 4, 8, 64, 20
local call, now, wait = redis.call, store.now, LOOK_EVERY
local worker_id, own_queues = unpack(cmsgpack.unpack(ARGV[1]))
local worker = workers.open(worker_id)
if not worker then return cmsgpack.pack(wait) end

-- Whether the flow has had a task that could start for long enough. A lane that turns out to be held is parked.
local function has_waited(queue, flow)
  local lanes, after = require('lib.lanes'), rules.of(queue.name).preempt_after
  local lane = lanes.open(flow.only or require('lib.lines').first_ready(queue, flow))
  local left = math.max(lane.place / 1000, lane.woken_at or 0, flow.asked_at or 0) + after - now
  if left > 0 then
    wait = math.min(wait, left)
    return false
  end
  if lane.kind or not require('lib.policies').agrees(worker.policy, queue, lane.task) then return false end
  local gates = require('lib.gates').of(lane, require('lib.jobs').find(lane.head))
  local shut, reason, opens = require('lib.admission').worst_refusal(gates, 1)
  if shut and opens ~= require('lib.admission').IMPOSSIBLE then
    require('lib.turns').hold_back(lane, gates, shut, reason, opens)
  end
  return not shut
end

local function may_take(queue, asker, job, lane)
  local flow, group = tenants.of(lane), workers.open(job.worker).group
  if lane.tenant == asker.member or not queue.shares[group] then return false end
  local left = preemption.slots(flow, group) - 1
  if not preemption.is_due(asker, flow, left, group) then return false end
  if asker.band < flow.band then return true end
  if lane.queue == queue.name and queue.by_time then
    local fair = require('lib.fair')
    -- A newcomer starts at the queue's clock, which may be ahead of the other's. That is no debt.
    if fair.clock(queue, asker) > math.max(fair.clock(queue, flow), queue.clock) then return false end
  end
  local preemptions = job.extra.preemptions
  return left > 0 or not preemptions or now - job.started > rules.of(lane.queue).preempt_after * 2 ^ (preemptions + 2)
end

-- Some preemptible jobs of this worker's queues, those of the tenant furthest over its share first.
local function candidates()
  local found, over, jobs, lanes = {}, {}, require('lib.jobs'), require('lib.lanes')
  for _, name in ipairs(own_queues) do
    for _, number in ipairs(call('SRANDMEMBER', preemption.key(name), MOST_JOBS - #found)) do
      local job = jobs.find(number)
      local lane = lanes.find(job.lane)
      local flow = tenants.of(lane)
      over[flow] = over[flow] or preemption.slots(flow, worker.group) / flow.weight
      found[#found + 1] = { number = number, job = job, lane = lane, over = over[flow] }
    end
  end
  table.sort(found, function(one, other)
    return one.over > other.over or (one.over == other.over and one.job.started < other.job.started)
  end)
  return found
end

local running
local function ask_for(queue, flow)
  running = running or candidates()
  for _, candidate in ipairs(running) do
    local job = candidate.job
    local is_free = not (job.extra.preempted_for or job.extra.revoked)
    if is_free and may_take(queue, flow, job, candidate.lane) then
      require('lib.jobs').note(candidate.number, job, 'preempted_for', { queue = queue.name, tenant = flow.member })
      job.extra.preemptions, flow.asked_at = (job.extra.preemptions or 0) + 1, now
      tenants.count_event(candidate.lane, 'outcome', 'preempted')
      require('lib.notices').send(job.worker, 'preempt ' .. job.ticket)
      return
    end
  end
end

-- Full workers do not claim, so nobody else sees that a countdown is over or that a gate has opened.
require('lib.agenda').catch_up(TIMERS_A_LOOK)

local names = worker.only and { worker.only }
  or call('ZRANGE', queues.find_group(worker.group).key, '0', MOST_QUEUES - 1)
for _, name in ipairs(names) do
  local queue = queues.open(name)
  if queue.size > 0 and not queues.has_idle_worker(name) then
    for _, id in ipairs(call('ZRANGE', queue.key, '0', MOST_FLOWS - 1)) do
      local flow = tenants.open_flow(name, id)
      if flow.in_line and has_waited(queue, flow) then ask_for(queue, flow) end
    end
  end
end
records.commit()
return cmsgpack.pack(wait)
