-- An attempt is one run of a job, held by one worker under one ticket.
local records, store, workers = require('lib.records'), require('lib.store'), require('lib.workers')
local tenants, queues, fair = require('lib.tenants'), require('lib.queues'), require('lib.fair')
local states, lanes, jobs = require('lib.gate_states'), require('lib.lanes'), require('lib.jobs')
local finished = require('lib.finished')

-- `holds` and `pauses` are for the calling worker to announce through Celery's signals.
-- `owed` has the slots of the tasks that have just stepped aside.
local attempts = { holds = {}, pauses = {}, owed = {} }
local NONE = {}

-- For each worker: its new tickets with their jobs, and the tickets that it has given up.
local granted, settled = {}, {}

function attempts.report_hold(lane, gate, reason, wait)
  if reason == 'paused' then return end
  tenants.count_event(lane, 'limit', gate.name or 'retry-after')
  if reason ~= 'concurrency' then
    attempts.holds[#attempts.holds + 1] = { lane.task, lane.tenant, gate.name or false, gate.group or false, wait }
  end
end

-- A digest of the windows that these gates charge, and of how much; or nothing if they have none.
local function rates_of(gates)
  local text
  for index = 1, #gates do
    local gate = gates[index]
    for _, window in ipairs(gate.rate and gate.rate.windows or NONE) do
      text = (text or '') .. cmsgpack.pack(gate.id, gate.rate.algorithm, window[3], gate.cost)
    end
  end
  return text and redis.sha1hex(text):sub(1, 8)
end

-- Counts `count` jobs of the lane as running, under gates that have admitted them. Returns what each of
-- them then holds, if anything: the `slots` of concurrency limits, and what rate limits `charged`.
-- For jobs that are claimed ahead, it also has their `rates`.
function attempts.occupy(worker, lane, gates, count, is_ahead)
  local queue, holds = queues.open(lane.queue), nil
  fair.start(queue, tenants.of(lane), count, is_ahead)
  tenants.count(lane, 'running', count)
  queue.running, worker.running = queue.running + count, worker.running + count
  for index = 1, #gates do
    local gate = gates[index]
    if gate.has_slots then
      states.open(gate.id).slots, holds = gate.running + count, holds or {}
      holds.slots = holds.slots or {}
      holds.slots[#holds.slots + 1] = gate.id
    elseif gate.may_hold and gate.rate then
      holds = holds or {}
      holds.charged = holds.charged or {}
      holds.charged[gate.name] = gate.cost
    end
  end
  local rates = is_ahead and rates_of(gates)
  if rates then
    holds = holds or {}
    holds.rates = rates
  end
  return holds
end

-- For how many milliseconds the job waited for a worker, and before that for a limit. Until its lane last left a
-- gate counts as the latter.
function attempts.waits(job, woken_at)
  local due = job.place / 1000
  local free_since = math.max(math.min(woken_at or due, job.started), due)
  return job.started - free_since, free_since - due
end

-- `group` is given if the queue's share in that group was charged.
function attempts.begin(worker, ticket, number, job, holds, group)
  job.worker, job.ticket, job.started, job.group = worker.id, ticket, store.now, group
  jobs.save(number, job)
  for name, value in pairs(holds or NONE) do
    -- A job with no `extra` is cheaper to settle.
    if name == 'rates' then
      job.rates = value
    else
      jobs.note(number, job, name, value)
    end
  end
  local words = granted[worker.id] or {}
  granted[worker.id], words[#words + 1], words[#words + 2] = words, ticket, number
end

-- What one job holds by itself.
local function release(worker, number, job, lane, tally, has_run)
  for limit, cost in pairs(has_run and job.extra.charged or NONE) do
    tally.costs = tally.costs or {}
    tally.costs[limit] = (tally.costs[limit] or 0) + cost
  end
  if job.extra.preemptible then require('lib.preemption').release(number, job, lane, attempts.owed) end
  for _, id in ipairs(job.extra.slots or NONE) do
    local state = states.open(id)
    state.slots = state.slots > 1 and state.slots - 1 or nil
    states.revisit(id)
  end
  job.extra.slots, job.extra.charged = nil, nil
  if worker.isolation and worker.isolation.ticket == job.ticket then worker.isolation = nil end
end

-- `ahead` has the `count` of some of the lane's jobs that were claimed ahead by this `group`, for how long they have
-- `occupied` slots, and for how long they have been `held`.
function attempts.catch_up(lane, ahead)
  local queue, flow, tenant = queues.open(lane.queue), tenants.of(lane)
  local share = ahead.group and queue.shares[ahead.group]
  fair.catch_up(queue, flow, ahead.count, ahead.occupied)
  if share and share.member then fair.catch_up(queues.open_group(ahead.group), share, ahead.count, ahead.occupied) end
  tenant.used, tenant.used_at = math.max(tenants.usage(tenant) - ahead.held + ahead.occupied, 0), store.now
end

-- What the lane's attempts hold together. `tally` has their count, and the number and runtime of those that started.
local function vacate(worker, lane, tally)
  local queue, flow, tenant = queues.open(lane.queue), tenants.of(lane)
  local count, runtime = tally.count, tally.runs > 0 and tally.runtime / tally.runs or nil
  for _, ahead in pairs(tally.ahead or NONE) do
    attempts.catch_up(lane, ahead)
  end
  for at, claim in pairs(tally.unstarted or NONE) do
    -- A window that was set after the claim has only the charges of others.
    if claim.rates == rates_of((require('lib.gates').of(lane, claim.job))) then
      require('lib.ahead').refund(lane, claim.job, claim.count, at)
    end
  end
  fair.stop(queue, flow, count, runtime)
  for group, in_group in pairs(tally.groups or NONE) do
    local share = queue.shares[group]
    if share and share.member then fair.stop(queues.open_group(group), share, in_group, runtime) end
  end
  tenants.count(lane, 'running', -count)
  queue.running, worker.running = queue.running - count, worker.running - count
  if runtime then require('lib.usage')(lane, tally.runs, 0, tally.runtime, tally.costs) end
  if tally.completed > 0 then tenants.count_event(lane, 'outcome', 'completed', tally.completed) end
  if tenant.held > 0 then states.revisit('tenant:' .. lane.tenant) end
  if queue.limits then states.revisit('queue:' .. lane.queue) end
end

local function tally_unstarted(tally, job)
  tally.unstarted = tally.unstarted or {}
  local claim = tally.unstarted[job.started] or { job = job, rates = job.rates, count = 0 }
  tally.unstarted[job.started] = claim
  if job.rates == claim.rates then claim.count = claim.count + 1 end
end

local function tally_ahead(tally, job, occupied)
  tally.ahead = tally.ahead or {}
  local ahead = tally.ahead[job.group or ''] or { group = job.group, count = 0, occupied = 0, held = 0 }
  tally.ahead[job.group or ''], ahead.count = ahead, ahead.count + 1
  ahead.occupied, ahead.held = ahead.occupied + (occupied or 0), ahead.held + store.now - job.started
end

-- The job has ended, and Celery has its result.
function attempts.finish(number, job, lane, state)
  if state then finished.add(job.id, number, lane, state) end
  jobs.unindex(number, job, lane)
  jobs.erase(number, job)
end

-- Each settlement is { job, ticket, outcome's name, runtime or false, outcome's fields, milliseconds in its slot }.
-- A stale one does nothing.
-- `crowd` is how many attempts a death among them took with it.
function attempts.settle(worker, settlements, crowd)
  local fields, tallies, others, deaths = {}, {}, {}, 0
  local tickets = settled[worker.id] or {}
  settled[worker.id] = tickets
  for index = 1, #settlements do
    fields[index] = 'j' .. settlements[index][1]
  end
  records.prefetch(records.work, fields)
  for index = 1, #settlements do
    local number, ticket, name, runtime, _, occupied = unpack(settlements[index])
    local job = jobs.find(number)
    if job and job.worker == worker.id and job.ticket == ticket then
      local lane, is_plain = lanes.open(job.lane), job.extra == jobs.NO_EXTRA
      local tally = tallies[lane] or { count = 0, runs = 0, runtime = 0, completed = 0 }
      tallies[lane], tally.count, tickets[#tickets + 1] = tally, tally.count + 1, ticket
      if runtime then
        tally.runs, tally.runtime = tally.runs + 1, tally.runtime + runtime
      end
      if job.group then
        tally.groups = tally.groups or {}
        tally.groups[job.group] = (tally.groups[job.group] or 0) + 1
      end
      if job.ahead then tally_ahead(tally, job, occupied) end
      if name == 'Unstarted' then
        if job.rates then tally_unstarted(tally, job) end
        if lane.cleared_at and lane.cleared_at >= job.started then jobs.note(number, job, 'revoked', true) end
      end
      if not is_plain then release(worker, number, job, lane, tally, runtime) end
      job.was_ahead = job.ahead
      job.worker, job.ticket, job.started, job.group, job.ahead, job.rates = nil, nil, nil, nil, nil, nil
      if name == 'Completed' and not job.extra.retry_job then
        tally.completed = tally.completed + 1
        attempts.finish(number, job, lane, 'COMPLETED')
      else
        others[#others + 1], deaths = settlements[index], deaths + (name == 'Died' and 1 or 0)
      end
    end
  end
  for lane, tally in pairs(tallies) do
    vacate(worker, lane, tally)
  end
  if others[1] then require('lib.outcomes')(others, crowd or deaths) end
end

records.before_commit(function()
  for id, tickets in pairs(settled) do
    records.call_in_chunks('HDEL', workers.held_key(id), tickets)
  end
  for id, words in pairs(granted) do
    records.call_in_chunks('HSET', workers.held_key(id), words)
  end
end)

return attempts
