-- Taking jobs out of format 1, so that its own code, which may still run, finds every count and line right.
local records, old = require('lib.records'), require('migrate.old')

local call, prefix, NONE = redis.call, old.prefix, {}
local old_jobs, touched = {}, {}

local function count(lane, state, change)
  local flow = old.tenants.find(lane.tenant).flows[lane.queue]
  local tier = old.queues.find(lane.queue).tiers[flow.tier]
  lane[state], flow[state], tier[state] = lane[state] + change, flow[state] + change, tier[state] + change
  touched[lane.id] = lane
end

local function vacate(job, lane)
  call('HDEL', prefix .. 'held:' .. job.worker, job.ticket)
  for _, id in ipairs(job.slots or NONE) do
    require('migrate.gates').edit(id, function(gate) gate.slots = (gate.slots or 1) - 1 end)
  end
  old.revisit('tenant:' .. lane.tenant)
end

function old_jobs.with_id(id)
  return call('SRANDMEMBER', prefix .. 'live:id:' .. id, '20')
end

-- Takes a waiting, scheduled or running job out of its lane and the indexes. Its record and message stay.
function old_jobs.remove(number, job)
  local lane = old.lanes.find(job.lane)
  count(lane, job.state, -1)
  if job.state == 'running' then vacate(job, lane) else call('ZREM', prefix .. 'lane:' .. lane.id, number) end
  if job.state == 'scheduled' then call('ZREM', prefix .. 'scheduled:' .. lane.queue, number) end
  local is_runnable = lane.broker and not job.back_at or lane.line and not lane.gate
  if job.state == 'waiting' and is_runnable then count(lane, 'runnable', -1) end
  call('SREM', prefix .. 'live:id:' .. job.id, number)
  for _, stamp in ipairs(job.stamps or NONE) do call('SREM', prefix .. 'live:' .. stamp, number) end
end

function old_jobs.count_endings(name, change)
  local queue = old.queues.find(name)
  local endings = (queue.endings or 0) + change
  queue.endings = endings > 0 and endings or nil
  old.queues.put(name, (queue.endings or next(queue.tiers)) and queue or false)
end

local function leave_line(lane, key, flow, queue)
  local line = prefix .. 'line:' .. lane.line
  call('ZREM', key, lane.id)
  if call('EXISTS', key) == 0 then call('ZREM', line, lane.tenant) end
  if not lane.gate then
    if lane.side then
      queue.sides[lane.side] = queue.sides[lane.side] > 1 and queue.sides[lane.side] - 1 or nil
      queue.sides = next(queue.sides) and queue.sides or nil
    end
    flow.ready = flow.ready - 1
    if flow.ready == 0 then
      queue.rivals = queue.rivals - 1
      queue.weight = queue.rivals > 0 and queue.weight - flow.weight or 0
    end
  elseif call('EXISTS', line) == 0 then
    require('migrate.gates').edit(lane.gate, function(gate) gate.clock = nil end)
    call('ZREM', prefix .. 'timers', lane.gate)
  else
    old.revisit(lane.gate)
  end
  lane.line, lane.gate = nil, nil
end

local function size(counts)
  return counts.waiting + counts.scheduled + counts.running
end

local function tidy_lane(lane)
  local first = lane.waiting > 0 and call('ZRANGE', prefix .. 'lane:' .. lane.id, '0', '0', 'WITHSCORES') or NONE
  if first[1] ~= lane.head then
    lane.head, lane.place, lane.passes, lane.lost_turns, lane.lost_at = first[1], tonumber(first[2]), nil, nil, nil
  end
  if lane.line then
    local key = prefix .. 'lanes:' .. #lane.tenant .. ':' .. lane.tenant .. lane.line
    if lane.head then
      call('ZADD', key, lane.priority * 9e14 + lane.place, lane.id)
    else
      leave_line(lane, key, old.tenants.find(lane.tenant).flows[lane.queue], old.queues.find(lane.queue))
    end
  end
  old.lanes.put(lane.id, size(lane) > 0 and lane)
  for _, key in ipairs({ prefix .. 'ages:queue:' .. lane.queue, prefix .. 'ages:tenant:' .. lane.tenant }) do
    if size(lane) > 0 then call('ZADD', key, lane.place or old.NEVER, lane.id) else call('ZREM', key, lane.id) end
  end
end

-- Drops the parts that are empty, and returns how many jobs the others have.
local function prune(parts)
  local jobs = 0
  for name, counts in pairs(parts) do
    jobs = jobs + size(counts)
    if size(counts) == 0 then parts[name] = nil end
  end
  return jobs
end

-- The script calls this, and no hook, since it changes gates.
function old_jobs.commit()
  local tenants, queues = {}, {}
  for _, lane in pairs(touched) do
    tenants[lane.tenant], queues[lane.queue] = old.tenants.find(lane.tenant), old.queues.find(lane.queue)
    tidy_lane(lane)
  end
  for id, tenant in pairs(tenants) do
    local jobs = prune(tenant.flows)
    old.tenants.put(id, jobs > 0 and tenant)
    if jobs > 0 then call('ZADD', prefix .. 'busiest', 'XX', -jobs, id) else call('ZREM', prefix .. 'busiest', id) end
  end
  for name, queue in pairs(queues) do
    old.queues.put(name, (prune(queue.tiers) > 0 or queue.endings) and queue or false)
  end
  touched = {}
end

-- Whether an attempt with this task id runs in format 1.
function old_jobs.is_running(id)
  for _, number in ipairs(old_jobs.with_id(id)) do
    if old.jobs.find(number).state == 'running' then return true end
  end
  return false
end

-- On the broker backlog, an old worker files anew a message whose job is in format 2. This drops the jobs
-- that are then left over: those of the task that were made between two times, in microseconds.
function old_jobs.drop_refiled(id, after, before)
  if not records.read(records.work, 'i' .. id) then return end
  local jobs, lanes = require('lib.jobs'), require('lib.lanes')
  for _, other in ipairs((jobs.page_with_id(id))) do
    local job, made_at = jobs.find(other), old.microseconds(other)
    if not job.worker and lanes.find(job.lane).kind == 'broker' and after < made_at and made_at < before then
      local lane = lanes.open(job.lane)
      lanes.remove(lane, other, job)
      jobs.unindex(other, job, lane)
      jobs.erase(other, job)
    end
  end
end

return old_jobs
