#!lua flags=allow-oom
-- Renews a worker's lease, or ends it, and takes back the jobs of one worker whose lease ran out.
--
-- request: { worker, lease (0 to leave), group, strict order, record, running }
--   record   its `policy`, `queues`, `hostname` and `backlog`
--   running  { job, ticket } for each attempt that it is running
-- ARGV[3]    the worker's policy, if it may not be stored yet
-- Returns false if the policy is needed, else { held, lost, preempted, wait, version to apply, has endings, pauses }.
--   held  { ticket, job, revoked } for each attempt that Redis counts as this worker's
--   lost  the tickets of `running` that are another's now
local records, store, lapses = require('lib.records'), require('lib.store'), require('lib.lapses')
local workers, fleet = require('lib.workers'), require('lib.fleet')
local jobs, attempts, agenda = require('lib.jobs'), require('lib.attempts'), require('lib.agenda')

local worker_id, lease, group, strict_order, record, running = unpack(cmsgpack.unpack(ARGV[1]))
local call, min, max, now, meta = redis.call, math.min, math.max, store.now, records.meta
local LEASES, DESCRIPTIONS, PAGE, DAY = records.prefix .. 'leases', records.prefix .. 'workers', 50, 86400000
-- One worker has this long to apply a new policy, before another does.
local APPLYING = 60000
-- While every worker is busy, timers are seen to at least this often.
local TIMER_LAG = 250
-- A job that was claimed ahead, and still runs after this long, starts to pay as it goes.
local NOT_SHORT = 40

local function held_by(id)
  local flat, held = call('HGETALL', workers.held_key(id)), {}
  for index = 1, #flat, 2 do
    held[#held + 1] = { flat[index], flat[index + 1] }
  end
  return held
end

-- Returns whether the worker is gone; a big pool takes several calls.
local function dismiss(id, outcome)
  local worker, held, settlements = workers.open(id), held_by(id), {}
  for index = 1, min(#held, PAGE) do
    settlements[index] = { held[index][2], held[index][1], outcome, false }
  end
  -- The last page of a big pool must not look like a task that died alone.
  local was_crowded = outcome == 'Died' and lapses.get('x' .. id) == 'crowded'
  if outcome == 'Died' then lapses.put('x' .. id, now + DAY, #held > PAGE and 'crowded' or '') end
  if held[1] then attempts.settle(worker, settlements, was_crowded and PAGE or #held) end
  if #held > PAGE then return false end
  call('ZREM', LEASES, id)
  call('HDEL', DESCRIPTIONS, id)
  if worker then
    call('ZREM', records.prefix .. 'idle:' .. worker.group, id)
    workers.save(id, false)
    fleet.leave(worker.group)
  end
  return true
end

local function register()
  local worker = workers.open(worker_id) or { id = worker_id, serial = 0, running = 0 }
  local before = worker.group
  if before ~= group then
    fleet.join(group, record.policy, record.queues, strict_order, require('lib.rules').of(nil).by_time)
    if before then
      call('ZREM', records.prefix .. 'idle:' .. before, worker_id)
      fleet.leave(before)
    end
    worker.group, worker.policy, worker.isolation = group, record.policy, nil
    worker.only = not record.queues[2] and record.queues[1] or nil
    call('HSET', DESCRIPTIONS, worker_id, cmsgpack.pack(record))
  end
  worker.lease = lease
  workers.save(worker_id, worker)
  call('ZADD', LEASES, math.floor(now + lease), worker_id)
  return worker
end

-- After a silence from every worker, Redis itself may have been away: each gets a lease to come back.
local function reaping_starts()
  local renewed, steady = tonumber(records.read(meta, 'renewed')) or 0, tonumber(records.read(meta, 'steady'))
  if now - renewed > lease / 2 then steady = math.floor(now) end
  records.write(meta, 'renewed', math.floor(now))
  records.write(meta, 'steady', steady)
  return steady + lease
end

-- Failures keep to a part of it. INFO may be forbidden.
local function note_maxmemory()
  local info = redis.pcall('INFO', 'memory')
  records.write(meta, 'maxmemory', type(info) == 'string' and info:match('\nmaxmemory:(%d+)') or false)
end

local function version_to_apply()
  local version, applied, applying = unpack(call('HMGET', meta.key, 'version', 'applied', 'applying'))
  if not version or version == applied then return false end
  local lent, till = cmsgpack.unpack(applying or cmsgpack.pack('', 0))
  if lent == version and till > now then return false end
  records.write(meta, 'applying', cmsgpack.pack(version, now + APPLYING))
  return version
end

local held, lost, preempted = {}, {}, {}
local worker, wait
if lease == 0 then
  wait = dismiss(worker_id, 'Returned') and store.NEVER or 0
else
  if not fleet.has_policy(record.policy) then
    if not ARGV[3] then return cmsgpack.pack(false) end
    fleet.add_policy(record.policy, cmsgpack.unpack(ARGV[3]))
  end
  worker = register()
  note_maxmemory()
  local oldest = call('ZRANGE', LEASES, '0', '0', 'WITHSCORES')
  local due = max(tonumber(oldest[2]), reaping_starts())
  if due <= now then dismiss(oldest[1], 'Died') end
  wait = min(lease / 5, max(due - now, 0))
  if require('lib.sweep').run(PAGE) then wait = min(wait, 20) end
  held = held_by(worker_id)
end
store.live_until = tonumber(call('ZRANGE', LEASES, '-1', '-1', 'WITHSCORES')[2]) or 0
agenda.catch_up(20)

for _, attempt in ipairs(held) do
  local extra = jobs.find(attempt[2]).extra
  attempt[3], preempted[#preempted + 1] = extra.revoked or false, extra.preempted_for and attempt[1] or nil
end
for _, attempt in ipairs(running) do
  local number, ticket = unpack(attempt)
  local job = jobs.find(number)
  if workers.has_lost(worker_id, ticket, job) then
    lost[#lost + 1] = ticket
  elseif job and job.ahead and now - job.started > NOT_SHORT then
    local held_for = now - job.started
    local lane = require('lib.lanes').open(job.lane)
    attempts.catch_up(lane, { group = job.group, count = 1, occupied = held_for, held = held_for })
    job.ahead = nil
    jobs.save(number, job)
  end
end
local version, has_endings = worker and version_to_apply(), worker and workers.has_endings(worker)
records.commit()
if worker and not worker.asleep then wait = min(wait, max(store.next_timer - now, TIMER_LAG)) end
return cmsgpack.pack({ held, lost, preempted, wait, version or false, has_endings or false, attempts.pauses })
