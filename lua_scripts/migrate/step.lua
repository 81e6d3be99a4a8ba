#!lua flags=allow-oom
-- One page of the upgrade from format 1, but for its jobs: see `peek` and `move`. Any number of callers may share it.
--
-- request: { is busy, silence, carried out, processor }
--   is busy      the caller is not merely polling
--   silence      the milliseconds for which format 1's code must have written nothing, before that format is closed
--   carried out  the revokes of the last reply
--   processor    a slot processor to hand over now, or false
-- Returns { state, wait, marks, has jobs, queues that stay in format 1, milliseconds since the last old write }.
--   state  'none' (there is no format 1), 'open', 'running' (the processor is), 'closing' or 'closed'
local records, store, old = require('lib.records'), require('lib.store'), require('migrate.old')

local is_busy, silence, carried_out, processor = unpack(cmsgpack.unpack(ARGV[1]))
local call, upgrade, prefix = redis.call, store.upgrading, old.prefix
-- In milliseconds: polls are frequent while old code has written lately. Later rounds of SCAN take their time.
local LIVELY, OFTEN, SELDOM, UNUSED, SCAN_PAUSE = 60000, 100, 1000, 10000, 20
local MARKER = 'This store has moved on to format 2. Upgrade celery-tenancy in this process.'

if not upgrade and not old.is_in_use() then
  return cmsgpack.pack({ call('EXISTS', old.META) == 1 and 'closed' or 'none', UNUSED })
elseif not upgrade then
  call('HSET', records.meta.key, 'format', '1')
  call('HSET', old.NOTES, 'late', '1', 'seen', store.now)
  return cmsgpack.pack({ 'open', 0 })
end

local quiet = store.now - math.max(upgrade.last, upgrade.seen)
local wait = quiet < LIVELY and OFTEN or SELDOM
-- However many workers poll, the work is done once.
if not is_busy and store.now < upgrade.next_poll then return cmsgpack.pack({ 'open', wait }) end
call('HSET', old.NOTES, 'next_poll', store.now + wait / 2)

local fleet, passes = require('migrate.fleet'), require('migrate.passes')
local state, has_jobs = upgrade.closing and 'closing' or 'open', call('EXISTS', prefix .. 'jobs') == 1

local function close()
  call('DEL', old.META)
  call('SET', old.META, MARKER)
  call('HSET', old.NOTES, 'closing', '1')
  call('HDEL', old.NOTES, 'controls', 'keys')
  upgrade.closing, state, wait = true, 'closing', 0
end

local function finish()
  call('UNLINK', old.NOTES, old.NOTES .. ':controls')
  records.write(records.meta, 'format', '2')
  store.upgrading = nil
  -- This counts the controls afresh.
  require('lib.controls').put('upgrade', {})
  state = 'closed'
end

for _, mark in ipairs(carried_out) do
  call('SET', prefix .. 'revoked:' .. mark, require('migrate.jobs').CARRIED_OUT, 'XX', 'KEEPTTL')
end
fleet.fence()
-- Format 1 makes this record when a tenant's tier changes.
call('HDEL', prefix .. 'queues', old.ELSEWHERE)

if processor then
  if not require('migrate.slots').take(processor) then state = 'running' end
elseif passes.controls() or require('migrate.history')() then
  wait = 0
elseif passes.keys() then
  wait = (passes.marks[1] or not upgrade.keys.done) and 0 or SCAN_PAUSE
elseif upgrade.closing then
  finish()
end
if state == 'open' and wait > 0 and quiet >= silence and not has_jobs and fleet.is_gone() and not processor then
  close()
end

local kept = {}
for name in pairs(fleet.kept_queues()) do kept[#kept + 1] = name end
require('lib.agenda').catch_up(20)
records.commit()
return cmsgpack.pack({ state, wait, passes.marks, has_jobs or not fleet.is_gone(), kept, quiet })
