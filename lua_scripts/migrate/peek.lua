#!lua flags=allow-oom
-- A page of format 1's jobs that are to be moved. Each lane's come in order. The lanes are picked at random, so that
-- no tenant waits for another's backlog, and callers seldom collide.
--
-- request: { seed, the caller's lease or false, the longest message to give }
-- Returns rows, then each row's message, or '' if it is longer or in the broker.
--   rows  { job, queue, its lane or false if it has ended, its tenant's tier or false, its age, its message's size }
local store, old = require('lib.store'), require('migrate.old')

local seed, lease, longest = unpack(cmsgpack.unpack(ARGV[1]))
if not store.upgrading then return { cmsgpack.pack({}) } end

local fleet, old_jobs = require('migrate.fleet'), require('migrate.old_jobs')
local call, prefix, NONE = redis.call, old.prefix, {}
-- A page is worth PAGE plain jobs of one lane. These keep `move` to a few milliseconds.
local PAGE, LANE_COST, BYTES_A_JOB, LANES = 48, 3, 5000, 6
local rows, reply, budget, seen = {}, { false }, PAGE, {}

local function add(number, queue)
  local job = old.jobs.find(number)
  -- The attempt that sent a retry may yet save a checkpoint, and has to store its RETRY first.
  if budget <= 0 or (job.state ~= 'running' and (job.retry or not job.lane) and old_jobs.is_running(job.id)) then
    return
  end
  local lane, size = job.lane and old.lanes.find(job.lane), call('HSTRLEN', prefix .. 'messages', number)
  local tier = lane and old.tenants.find(lane.tenant).tier
  rows[#rows + 1] = { number, queue or lane.queue, lane or false, tier
    or false, math.max(store.now - number / 100, 0), size }
  reply[#rows + 1] = size <= longest and call('HGET', prefix .. 'messages', number) or ''
  budget = budget - 1 - size / BYTES_A_JOB - #(job.stamps or NONE) / 4 - (lane and not seen[lane] and LANE_COST or 0)
  if lane then seen[lane] = true end
end

local function add_first(key, highest, most, queue)
  if budget <= 0 then return end
  for _, number in ipairs(call('ZRANGE', key, '-inf', highest, 'BYSCORE', 'LIMIT', '0', most)) do add(number, queue) end
end

local function add_queue(name)
  local ages, waiting = prefix .. 'ages:queue:' .. name, string.format('(%d', old.NEVER)
  add_first(prefix .. 'endings:' .. name, store.now, PAGE, name)
  add_first(prefix .. 'scheduled:' .. name, store.now, PAGE / 2, name)
  local count = call('ZCOUNT', ages, '-inf', waiting)
  local first = count > LANES and seed % (count - LANES + 1) or 0
  local ids = count > 0 and call('ZRANGE', ages, first, first + math.min(count, LANES) - 1) or NONE
  for _, id in ipairs(ids) do add_first(prefix .. 'lane:' .. id, waiting, math.ceil(PAGE / #ids), name) end
  if budget <= 0 then return end
  local key, after = prefix .. 'scheduled:' .. name, string.format('(%d', store.now)
  for _, number in ipairs(call('ZRANGE', key, after, '+inf', 'BYSCORE', 'LIMIT', '0', PAGE)) do
    add(number, name)
  end
end

for _, number in ipairs(lease and fleet.orphans(lease) or NONE) do add(number) end
local kept = fleet.kept_queues()
for _, name in ipairs(call('HRANDFIELD', prefix .. 'queues', '100')) do
  if budget > 0 and not kept[name] then add_queue(name) end
end
reply[1] = cmsgpack.pack(rows)
return reply
