#!lua flags=allow-oom
-- Settles a worker's finished attempts, then fills its free slots in fair order.
-- A resend gets the same attempts back, and charges nothing twice.
--
-- request: { worker, serial, free slots, how many more it would take ahead, settlements }
-- Returns { rows, short, parts, wait, is asleep, holds, pauses, has endings }, then each row's message.
--   rows  { job, queue, tenant, tier, admitted at, wait for a worker, wait for a limit, notes }
--         A row's ticket is "<serial>.<its index>"
--   short how many of the first rows may wait for a slot; see `lib.ahead`
--   parts for their tenants, how much of the pool those may fill
--   wait  milliseconds until there may be more to do; false if the worker is not registered
local records = require('lib.records')

local worker_id, serial, free, ahead, settlements = unpack(cmsgpack.unpack(ARGV[1]))
records.prefetch(records.meta, { 'format', 'store', 'offset', 'stopped_at', 'retention', 'w' .. worker_id })

local store, notices, workers = require('lib.store'), require('lib.notices'), require('lib.workers')
local queues, attempts, picking = require('lib.queues'), require('lib.attempts'), require('lib.picking')

local TIMERS_A_CALL = 24

local worker = workers.open(worker_id)
if not worker then return { cmsgpack.pack({ {}, 0, {}, free == 0 and store.NEVER, false, {}, {}, false }) } end

local claim = {
  worker = worker,
  group = not worker.only and queues.open_group(worker.group),
  ticket_prefix = serial .. '.',
  free = free,
  ahead = ahead,
  short = 0,
  parts = {},
  rows = {},
  messages = { false },
  bytes = 0,
}

local function replay()
  local jobs, lanes = require('lib.jobs'), require('lib.lanes')
  local number = redis.call('HGET', workers.held_key(worker_id), claim.ticket_prefix .. #claim.rows)
  local job = number and jobs.find(number)
  if not (job and job.worker) then return end
  local lane = lanes.find(job.lane)
  local tier = require('lib.tenants').of(lane).tier
  picking.deliver(claim, number, job, lane, tier)
  return replay()
end

local function fall_asleep()
  local key = records.prefix .. 'idle:' .. worker.group
  worker.asleep = true
  redis.call('ZADD', key, 'NX', string.format('%d', store.now), worker_id)
  -- Every idle worker knows the next timer. Those that came for nothing hang back, so that a big fleet is no herd.
  return claim.rows[1] and 0 or 2 * (redis.call('ZCARD', key) - 1)
end

-- This worker can take no more, so a sleeper must watch its queues.
local function hand_on()
  if worker.asleep then redis.call('ZREM', records.prefix .. 'idle:' .. worker.group, worker_id) end
  worker.asleep = nil
  if notices.wake_group(worker.group) then return end
  for _, peer in ipairs(queues.find_group(worker.group).peers) do
    notices.wake_group(peer)
  end
end

if settlements[1] then attempts.settle(worker, settlements) end
if store.next_timer <= store.now then require('lib.agenda').run(TIMERS_A_CALL) end

local wait, least_wait = 0, nil
if free + ahead > 0 and serial <= worker.serial then
  replay()
else
  if free + ahead > 0 then worker.serial = serial end
  wait = picking.fill(claim)
  if wait == 'empty' then
    least_wait, notices.watcher = fall_asleep(), worker.group
  elseif wait ~= 0 then
    hand_on()
  end
end

local has_endings = workers.has_endings(worker)
records.commit()
if least_wait then
  wait = math.max(store.next_timer - store.now, least_wait)
elseif wait == 'full' then
  wait = store.next_timer <= store.now and 0 or store.NEVER
end
local is_asleep, holds, pauses = least_wait ~= nil, attempts.holds, attempts.pauses
claim.messages[1] = cmsgpack.pack({ claim.rows, claim.short, claim.parts, wait, is_asleep, holds, pauses, has_endings })
return claim.messages
