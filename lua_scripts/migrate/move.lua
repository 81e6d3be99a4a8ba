#!lua flags=allow-oom
-- Moves jobs from format 1 to format 2, each under its own number. One that has changed since `peek` is left alone.
--
-- request: { lanes, jobs }
--   lanes  descriptions, as `lib.filing` reads them
--   jobs   { number, queue, its old lane or false, the index of its new one or false, a large message's key or false }
-- Returns how many it moved.
local records, store, old = require('lib.records'), require('lib.store'), require('migrate.old')

local descriptions, rows = unpack(cmsgpack.unpack(ARGV[1]))
if not store.upgrading then return cmsgpack.pack(0) end

local fleet, moving = require('migrate.fleet'), require('migrate.moving')
local call, prefix = redis.call, old.prefix

local function is_unchanged(number, job, queue, lane_id)
  if not job or (job.lane or false) ~= lane_id then return false end
  if job.state == 'running' then return fleet.is_dead(job.worker) end
  -- Whoever has borrowed an ending is writing its result.
  return job.lane or tonumber(call('ZSCORE', prefix .. 'endings:' .. queue, number)) <= store.now
end

local moved = 0
for _, row in ipairs(rows) do
  local number, queue, lane_id, index, body = unpack(row)
  local job = old.jobs.find(number)
  if is_unchanged(number, job, queue, lane_id) and (not body or call('EXISTS', records.prefix .. body) == 1) then
    if job.lane then moving.job(number, job, descriptions[index], body) else moving.ending(number, job, queue, body) end
    moved = moved + 1
  end
end
require('migrate.old_jobs').commit()
records.commit()
return cmsgpack.pack(moved)
