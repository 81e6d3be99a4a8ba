-- An attempt is one run of a job, held by one worker under one ticket.
local records, store, workers = require('lib.records'), require('lib.store'), require('lib.workers')
local tenants, queues, fair = require('lib.tenants'), require('lib.queues'), require('lib.fair')
local states, lanes, jobs = require('lib.gate_states'), require('lib.lanes'), require('lib.jobs')

-- `holds` and `pauses` are for the calling worker to announce through Celery's signals.
local attempts = { holds = {}, pauses = {} }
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

-- Counts `count` jobs of the lane as running, under gates that have admitted them. Returns the gates' ids that
-- count slots themselves.
function attempts.occupy(worker, lane, gates, count)
  local queue, slots = queues.open(lane.queue), nil
  fair.start(queue, tenants.of(lane), count)
  tenants.count(lane, 'running', count)
  queue.running, worker.running = queue.running + count, worker.running + count
  for index = 1, #gates do
    if gates[index].has_slots then
      states.open(gates[index].id).slots = gates[index].running + count
      slots = slots or {}
      slots[#slots + 1] = gates[index].id
    end
  end
  return slots
end

-- `group` is given if the queue's share in that group was charged.
function attempts.begin(worker, ticket, number, job, slots, group)
  job.worker, job.ticket, job.started, job.group = worker.id, ticket, store.now, group
  if slots then jobs.note(number, job, 'slots', slots) else jobs.save(number, job) end
  local words = granted[worker.id] or {}
  granted[worker.id], words[#words + 1], words[#words + 2] = words, ticket, number
end

local function vacate(worker, job, lane, runtime)
  local queue, flow, tenant = queues.open(lane.queue), tenants.of(lane)
  fair.stop(queue, flow, runtime)
  local share = job.group and queue.shares[job.group]
  if share and share.member then fair.stop(queues.open_group(job.group), share, runtime) end
  tenants.count(lane, 'running', -1)
  queue.running, worker.running = queue.running - 1, worker.running - 1
  if tenant.held > 0 then states.revisit('tenant:' .. lane.tenant) end
  if queue.limits then states.revisit('queue:' .. lane.queue) end
  for _, id in ipairs(job.extra.slots or NONE) do
    local state = states.open(id)
    state.slots = state.slots > 1 and state.slots - 1 or nil
    states.revisit(id)
  end
  if worker.isolation and worker.isolation.ticket == job.ticket then worker.isolation = nil end
  local tickets = settled[worker.id] or {}
  settled[worker.id], tickets[#tickets + 1] = tickets, job.ticket
  job.worker, job.ticket, job.started, job.group = nil, nil, nil, nil
  if job.extra.slots then job.extra.slots = nil end
end

-- The job has ended, and Celery has its result.
function attempts.finish(number, job, lane, label, state)
  tenants.count_event(lane, 'outcome', label)
  if state then require('lib.finished').add(job.id, number, lane, state) end
  jobs.unindex(number, job, lane)
  jobs.erase(number, job)
end

-- Each settlement is { job, ticket, outcome's name, runtime or false, outcome's fields }. A stale one does nothing.
-- `crowd` is how many attempts a death among them took with it.
function attempts.settle(worker, settlements, crowd)
  local fields, deaths = {}, 0
  for index = 1, #settlements do
    fields[index] = 'j' .. settlements[index][1]
    if settlements[index][3] == 'Died' then deaths = deaths + 1 end
  end
  records.prefetch(records.work, fields)
  for index = 1, #settlements do
    local number, ticket, name, runtime, outcome = unpack(settlements[index])
    local job = jobs.find(number)
    if job and job.worker == worker.id and job.ticket == ticket then
      local lane = lanes.open(job.lane)
      vacate(worker, job, lane, runtime or nil)
      if job.extra.retry_job then
        require('lib.outcomes').hand_to_retry(number, job, lane, name, outcome)
      elseif name == 'Completed' then
        attempts.finish(number, job, lane, 'completed', 'COMPLETED')
      else
        require('lib.outcomes')[name](number, job, lane, outcome, crowd or deaths)
      end
    end
  end
end

records.before_commit(function()
  for id, tickets in pairs(settled) do records.call_in_chunks('HDEL', workers.held_key(id), tickets) end
  for id, words in pairs(granted) do records.call_in_chunks('HSET', workers.held_key(id), words) end
end)

return attempts
