-- Filling a worker's free slots: the queue whose turn it is, its tenant whose turn it is, and that one's first lane.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')
local queues, policies, fair = require('lib.queues'), require('lib.policies'), require('lib.fair')
local tenants, states, admission = require('lib.tenants'), require('lib.gate_states'), require('lib.admission')
local gates_of, lanes = require('lib.gates').of, require('lib.lanes')
local jobs, attempts = require('lib.jobs'), require('lib.attempts')

local NONE = {}
-- These keep one call to a few milliseconds. A flow with many fruitless tries is passed over until the next call.
local MOST_STEPS, MOST_BYTES, MOST_TRIES, VISITS_A_PICK = 60, 262144, 16, 8
-- How often a job that costs more than a lowered limit allows is looked at again.
local FIRST_RECHECK, LONGEST_RECHECK = 5000, 300000
-- In milliseconds of tiny tasks.
local TURN, TURN_AHEAD = 2, 8
local MOST_AHEAD = 64

local picking = {}

-- `claim` has the worker, its group, the serial, the free slots, how many more it may take `ahead`, and so far: rows,
-- messages, bytes, and how many of the first rows are `short`, as `lib.ahead` allows.
function picking.deliver(claim, number, job, lane, tier)
  local extra, message, index = job.extra, jobs.message(number), #claim.rows + 1
  local notes = extra ~= jobs.NO_EXTRA
    and {
      stale = extra.stale,
      redelivered = extra.redelivered,
      alone = extra.alone,
      body = extra.body,
      renamed = extra.renamed and job.id,
      postponed = extra.postponed,
      preemptible = extra.preemptible,
    }
  local for_worker, for_limit = attempts.waits(job, lane.woken_at)
  claim.rows[index] = { number, lane.queue, lane.tenant, tier, job.started, for_worker, for_limit, notes }
  claim.messages[index + 1], claim.bytes = message, claim.bytes + #message
  if job.ahead then claim.short = index end
end

-- Hands out the lane's first `count` jobs. `first` has their numbers, and that of the next one, with their places.
-- With no `task`, which is its policy, the job is only to be filed again.
local function hand_out(claim, lane, first, count, gates, tier, task)
  local is_stale, is_ahead = not task, claim.ahead > 0 or nil
  local worker, group = claim.worker, claim.group
  if group then fair.start(group, queues.share(group, lane.queue), count, is_ahead) end
  local holds = attempts.occupy(worker, lane, gates, count, is_ahead)
  lanes.remove_first(lane, count, first[2 * count + 1], tonumber(first[2 * count + 2]))
  for index = 1, count do
    local number, ticket = first[2 * index - 1], claim.ticket_prefix .. #claim.rows
    local job = jobs.find(number)
    attempts.begin(worker, ticket, number, job, holds, group and group.id)
    job.ahead = is_ahead
    if is_stale or job.extra.stale then jobs.note(number, job, 'stale', is_stale) end
    if task and task.preemptible then require('lib.preemption').enlist(number, job, lane) end
    picking.deliver(claim, number, job, lane, tier)
    if lane.kind == 'alone' and not is_stale then require('lib.suspects').start(worker, ticket, lane.queue) end
  end
end

-- Among many tenants, changing from one to the next costs more than a tiny task takes. So a turn is as many tasks
-- as fit in TURN, while that stays a small part of one round of the tenants, and of the pool. Jobs that are claimed
-- ahead do not start at once, and their turn goes by the `part` of the pool that they may have.
local function turn_length(claim, queue, flow, lane, part)
  if not (queue.by_time and flow.only) or lane.kind or lane.turn or store.upgrading then return 1 end
  local turn, most = TURN, math.min(queue.size / 8, claim.free, (claim.worker.running + claim.free) / 4)
  if part then
    turn, most = TURN_AHEAD, math.min(claim.free + claim.ahead, MOST_AHEAD * part)
  end
  local length = math.min(turn / (flow.estimate or queue.estimate), most, lane.waiting)
  return length < 2 and 1 or math.floor(length)
end

-- Reads the lane's first jobs. Returns them, and how many of them can be admitted as one.
local function read_first(lane, most, suits)
  local first, fields = redis.call('ZRANGE', lanes.key(lane), '0', string.format('%d', most), 'WITHSCORES'), {}
  for index = 1, most do
    fields[2 * index - 1], fields[2 * index] = 'j' .. first[2 * index - 1], 'm' .. first[2 * index - 1]
  end
  records.prefetch(records.work, fields)
  for index = 1, most do
    if not suits(jobs.find(first[2 * index - 1])) then return first, index - 1 end
  end
  return first, most
end

local function is_like_others(job)
  return not (job.extra.costs or job.extra.expires or job.extra.body)
end

local function reweigh(queue, flow, terms)
  if terms.weight ~= flow.weight then
    fair.reweigh(queue, flow, terms.weight, rules.band(rules.of(queue.name), terms.weight))
  end
end

-- Hands out some of the lane's jobs and returns true, or changes nothing.
local function try_ahead(claim, queue, flow, lane)
  local ahead = require('lib.ahead')
  if not ahead.suits_lane(queue, flow, lane) then return end
  if not policies.agrees(claim.worker.policy, queue, lane.task) then return end
  local part = ahead.part_of_pool(claim.group, queue, flow)
  local first, count = read_first(lane, turn_length(claim, queue, flow, lane, part), ahead.suits_job)
  if count == 0 or lane.shape ~= policies.in_force(queue, lane.task).shape then return end
  local gates, terms, has_line, task = gates_of(lane, jobs.find(lane.head))
  count = (has_line or task.preemptible) and 0 or ahead.admit(gates, count)
  if count == 0 then return end
  reweigh(queue, flow, terms)
  claim.parts[lane.tenant] = part
  hand_out(claim, lane, first, count, gates, terms.name, task)
  claim.free, claim.ahead = math.max(claim.free - count, 0), claim.ahead - math.max(count - claim.free, 0)
  return true
end

local function put_off_too_costly(lane, number, job, gate)
  local recheck = math.min((job.extra.recheck or FIRST_RECHECK / 2) * 2, LONGEST_RECHECK)
  jobs.note(number, job, 'too_costly', gate.name)
  job.extra.recheck = recheck
  lanes.move(lane, number, job, lanes.place_after(recheck))
end

local function try_gates(claim, queue, flow, lane, first, count)
  local job = jobs.find(lane.head)
  local gates, terms, has_line, task = gates_of(lane, job)
  reweigh(queue, flow, terms)
  local lined, shut, reason, wait = has_line and require('lib.turns').gate_with_line(gates, lane), nil, nil, nil
  for index = 1, #gates do
    local rate = gates[index].rate
    -- A smooth limit would take several starts for one costly one.
    if rate and rate.burst then count = 1 end
  end
  if lined then
    shut, reason, wait = admission.worst_refusal(gates, 1)
  elseif count == 1 or admission.admit(gates, count) then
    count, shut, reason, wait = 1, admission.admit(gates, 1)
  end
  if wait == admission.IMPOSSIBLE then
    put_off_too_costly(lane, lane.head, job, shut)
  elseif shut or lined then
    if shut then attempts.report_hold(lane, shut, reason, wait) end
    require('lib.turns').hold_back(lane, gates, shut or lined, reason, wait)
  else
    hand_out(claim, lane, first, count, gates, terms.name, task)
    if has_line then require('lib.turns').pass_on(lane, gates) end
    claim.free = claim.free - count
    return true
  end
end

-- Starts the lane's first jobs and returns true, or moves the lane or its first job out of the way.
local function try(claim, queue, flow, lane)
  local policy, in_force = claim.worker.policy, policies.in_force(queue, lane.task)
  local is_stale = in_force and lane.shape ~= in_force.shape
  if
    not policies.entry(policy, 'task:' .. lane.task) or (is_stale and not policies.agrees(policy, queue, lane.task))
  then
    return require('lib.lines').park_aside(lane, 'worker:' .. #queue.name .. ':' .. queue.name .. lane.task, lane.task)
  elseif lane.kind == 'alone' and not is_stale and not require('lib.suspects').may_start(claim.worker) then
    return require('lib.lines').park_aside(lane, require('lib.suspects').gate_id(queue.name), '')
  end
  local first, count = read_first(lane, is_stale and 1 or turn_length(claim, queue, flow, lane), is_like_others)
  local job = jobs.find(lane.head)
  if job.extra.expires and job.extra.expires <= store.now then
    require('lib.endings').withdraw(lane.head, job, 'expired')
  elseif store.upgrading and require('migrate.jobs').is_revoked(job) then
    require('lib.endings').withdraw(lane.head, job, 'revoked')
  elseif is_stale then
    -- The worker works out its new lane, which takes none of its slots.
    hand_out(claim, lane, first, 1, NONE, flow.tier)
  else
    return try_gates(claim, queue, flow, lane, first, math.max(count, 1))
  end
end

local function wake_side(gate_id)
  local lines = require('lib.lines')
  local lane_id, position = lines.first_parked(gate_id)
  local lane = lanes.open(lane_id)
  lines.wake(lane, position, 1000)
  return lane
end

-- Wakes the lanes that wait for a worker like this one. Returns a suspect's lane, if that is to go first.
local function look_at_sides(claim, queue)
  local worker = claim.worker
  for gate_id, task in pairs(queue.sides) do
    if task ~= '' then
      if policies.agrees(worker.policy, queue, task) then wake_side(gate_id) end
    elseif require('lib.suspects').may_start(worker) then
      return wake_side(gate_id)
    else
      require('lib.suspects').volunteer(worker, queue.name)
    end
  end
end

-- Also returns a flow, if the slot is owed to that.
local function next_queue(claim)
  local worker, group = claim.worker, claim.group
  if worker.isolation and worker.isolation.queue then return queues.open(worker.isolation.queue) end
  while attempts.owed[1] do
    local queue, flow = require('lib.preemption').heir(table.remove(attempts.owed), worker.group)
    if flow.in_line and queue.shares[worker.group] then return queue, flow end
  end
  if not group then return worker.only and not claim.is_exhausted and queues.open(worker.only) end
  local share = group.size > 0 and fair.first(group, queues.share)
  return share and queues.open(share.member)
end

local function take_turn(claim, queue, owed)
  local lane = queue.sides and claim.free > 0 and look_at_sides(claim, queue)
  if not lane and claim.worker.isolation and claim.worker.isolation.queue then return end
  local flow = lane and lane.flow or owed or queue.size > 0 and fair.first(queue, tenants.load_flow)
  if not flow then
    claim.passed[#claim.passed + 1], claim.is_exhausted = queue, true
    return claim.group and fair.set_aside(claim.group, queues.share(claim.group, queue.name))
  end
  lane = lane or lanes.open(flow.only or require('lib.lines').first_ready(queue, flow))
  if claim.ahead > 0 and try_ahead(claim, queue, flow, lane) then return end
  -- What comes after this job in the fair order must not overtake it, or wait behind it in the worker.
  claim.ahead = 0
  if claim.free > 0 and not try(claim, queue, flow, lane) then
    fair.charge_try(queue, flow)
    flow.tries = (flow.tries or 0) + 1
    if flow.tries >= MOST_TRIES then
      fair.set_aside(queue, flow)
      claim.has_more = true
    end
  end
end

-- Returns 'empty' if it ran out of work, 'full', or the milliseconds after which the worker is to ask again.
function picking.fill(claim)
  local worker, steps = claim.worker, 0
  local function has_free_worker(name)
    return claim.free > 0 and queues.find(name).shares[worker.group] or queues.has_idle_worker(name)
  end

  claim.passed = {}
  if worker.isolation or attempts.owed[1] then claim.ahead = 0 end
  while true do
    local visits = states.due[1] and require('lib.turns').visit_due(VISITS_A_PICK, has_free_worker) or 0
    if claim.free + claim.ahead == 0 then return 'full' end
    local apart = worker.isolation and require('lib.suspects').wait(worker)
    if apart then return apart end
    if steps >= MOST_STEPS or claim.bytes >= MOST_BYTES then return claim.free > 0 and 0 or 'full' end
    if visits > 0 and claim.is_exhausted then
      for _, queue in ipairs(claim.group and claim.passed or NONE) do
        fair.bring_back(claim.group, queues.share(claim.group, queue.name))
      end
      claim.passed, claim.is_exhausted = {}, false
    end
    local queue, owed = next_queue(claim)
    if not queue and visits == 0 then return claim.free == 0 and 'full' or claim.has_more and 0 or 'empty' end
    if queue then take_turn(claim, queue, owed) end
    steps = steps + visits + 1
  end
end

return picking
