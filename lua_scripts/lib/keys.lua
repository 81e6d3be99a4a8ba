-- One task at a time for a key: unique, debounced and ordered tasks.
--
-- The sorted set `key:<id>` has a key's jobs in the order sent. All but the first are blocked, in their own lanes.
-- A retry, or the replay of a failure that holds its key, takes the place of the job that it goes on from.
-- The field 'k<id>' names the job that a duplicate merges into. There is no lock: a job's end frees its key.
-- An id may go on with a mark of the job's errbacks. Jobs with different marks share the order, and do not merge.
--
-- job.extra.key has `id`, `kind` (for people), and any of
--   merges        'start' or 'end': until when a further send is a duplicate
--   keeps_last    a duplicate's arguments replace the survivor's
--   quiet         for a debounce, the milliseconds without a send; it starts by `deadline`, `max_wait` after the first
--   lasts         the latest expiry among its duplicates, which its retries have too
--   holds         a final failure holds the key, and is then `held`
local records, store = require('lib.records'), require('lib.store')
local lanes, jobs = require('lib.lanes'), require('lib.jobs')
local has_started = require('lib.survivors').has_started

local call, work = redis.call, records.work
local keys, UNMARKED = {}, 20

local function order_key(id)
  return records.prefix .. 'key:' .. id:sub(1, UNMARKED)
end

function keys.unblock(number, job)
  if job.place ~= lanes.NO_PLACE then return end
  local place = job.extra.after
  jobs.note(number, job, 'after', nil)
  lanes.move(lanes.open(job.lane), number, job, place)
end

function keys.block(job)
  if job.place ~= lanes.NO_PLACE then
    job.extra.after, job.place = job.place, lanes.NO_PLACE
  end
end

local function extend_expiry(job, lasts)
  local expires = job.extra.expires
  job.extra.expires = expires and lasts < store.NEVER and math.max(expires, lasts) or nil
end

-- Puts a job that is in no lane yet in its key's order, and blocks it unless it is first.
function keys.join(number, job, follows)
  local key, order = job.extra.key, order_key(job.extra.key.id)
  local score = follows and call('ZSCORE', order, follows)
  call('ZADD', order, score or number, number)
  if key.merges and (not follows or records.read(work, 'k' .. key.id) == follows) then
    records.write(work, 'k' .. key.id, number)
  end
  if follows and key.lasts then extend_expiry(job, key.lasts) end
  if key.quiet and not follows then
    key.deadline = lanes.place_after(key.max_wait)
    job.place = math.max(job.place, lanes.place_after(key.quiet))
  end
  if call('ZRANGE', order, '0', '0')[1] ~= number then keys.block(job) end
end

function keys.leave(number, key)
  if key.merges and records.read(work, 'k' .. key.id) == number then records.write(work, 'k' .. key.id, false) end
  if key.held then return end
  call('ZREM', order_key(key.id), number)
  local first = call('ZRANGE', order_key(key.id), '0', '0')[1]
  local job = first and jobs.find(first)
  if job and job.lane then keys.unblock(first, job) end
end

-- The survivor expires only once both would have.
local function merge_expiry(number, job, lane, expires)
  local key, before = job.extra.key, job.extra.expires
  if not (before or expires) then return end
  key.lasts = math.max(key.lasts or 0, before or store.NEVER, expires or store.NEVER)
  extend_expiry(job, key.lasts)
  if job.extra.expires == before then return end
  require('lib.timers').unset(lane.tenant, 'x' .. number)
  if job.extra.expires then jobs.set_expiry(number, job, lane) end
end

local function take_arguments(number, job, duplicate, message)
  local extra = job.extra
  if extra.body then call('UNLINK', records.prefix .. extra.body) end
  -- The message has the duplicate's id, which its reader replaces.
  extra.costs, extra.body, extra.renamed = duplicate.extra.costs, duplicate.extra.body, true
  records.write(work, 'm' .. number, message)
end

-- Merges `duplicate`, which was bound for `lane`, into the survivor.
function keys.merge(number, job, duplicate, lane, message)
  local key, own_lane = duplicate.extra.key, lanes.open(job.lane)
  local keeps_last = key.keeps_last and not has_started(job)
  if duplicate.extra.body and not keeps_last then call('UNLINK', records.prefix .. duplicate.extra.body) end
  jobs.save(number, job)
  merge_expiry(number, job, own_lane, duplicate.extra.expires)
  if has_started(job) then return end

  local is_blocked = job.place == lanes.NO_PLACE
  local place = math.min(is_blocked and job.extra.after or job.place, duplicate.place)
  if key.quiet then
    local quiet = math.max(duplicate.place, lanes.place_after(key.quiet))
    place = math.min(quiet, job.extra.key.deadline or quiet)
  end
  if keeps_last then
    take_arguments(number, job, duplicate, message)
  else
    lane = own_lane
  end
  if is_blocked then
    job.extra.after, place = place, lanes.NO_PLACE
  end
  if lane ~= own_lane or place ~= job.place then
    lanes.remove(own_lane, number, job)
    job.lane, job.place = lane.id, place
    lanes.add(lane, number, place)
  end
end

return keys
