-- What format 2's scripts need to know of jobs and revokes that are still in format 1.
local records, store, old = require('lib.records'), require('lib.store'), require('migrate.old')

local call, prefix, NONE = redis.call, old.prefix, {}
local DAY, RECHECK = 86400000, 100
-- Format 1 writes '1' under a revoke's key. This value says that format 2 has carried it out.
local shared = { CARRIED_OUT = '2' }

-- An old sender's revoke leaves only a key, which a pass takes a moment to find.
function shared.is_revoked(job)
  if store.upgrading.keys.done == store.upgrading.last then return false end
  local keys = { prefix .. 'revoked:id:' .. job.id }
  for index, stamp in ipairs(job.extra.stamps or NONE) do keys[index + 1] = prefix .. 'revoked:' .. stamp end
  for _, key in ipairs(keys) do
    if call('EXISTS', key) == 1 then return true end
  end
  return false
end

-- An old worker may be the one to get this job's message from the broker.
function shared.withdraw_message(number)
  if not store.upgrading.closing then call('SET', prefix .. 'withdrawn:' .. number, '1', 'PX', 30 * DAY) end
end

local function cancel(number, job)
  if job.state == 'running' then
    job.revoked = true
    old.jobs.put(number, job)
    return redis.pcall('PUBLISH', prefix .. 'worker:' .. job.worker, 'revoke ' .. job.ticket)
  end
  local old_jobs, lane = require('migrate.old_jobs'), old.lanes.find(job.lane)
  old_jobs.remove(number, job)
  old_jobs.count_endings(lane.queue, 1)
  old.jobs.put(number, { id = job.id, task = lane.task, state = 'ended', verdict = 'revoked' })
  call('ZADD', prefix .. 'endings:' .. lane.queue, math.floor(store.now), number)
  require('lib.finished').add(job.id, number, lane, 'CANCELLED')
  if lane.broker then shared.withdraw_message(number) end
end

-- Revokes a page of format 1's jobs with this mark. Returns how many, or 'more' if it is to be called again.
function shared.revoke(mark)
  if store.upgrading.closing then return 0 end
  call('SET', prefix .. 'revoked:' .. mark, shared.CARRIED_OUT, 'PX', DAY, 'NX')
  local cursor_key = old.NOTES .. ':revoking:' .. mark
  local cursor, numbers =
    unpack(call('SSCAN', prefix .. 'live:' .. mark, call('GET', cursor_key) or '0', 'COUNT', '25'))
  for _, number in ipairs(numbers) do
    local job = old.jobs.find(number)
    if job.lane then cancel(number, job) end
  end
  if numbers[1] then require('migrate.old_jobs').commit() end
  if cursor == '0' then call('DEL', cursor_key) else call('SET', cursor_key, cursor, 'PX', 60000) end
  return cursor == '0' and #numbers or 'more'
end

-- Where format 2 keeps a checkpoint that format 1 had under a task id, while no job has that id.
function shared.stray_checkpoint(id)
  return 'checkpoint:id:' .. id
end

-- Moves the job of a message that the broker has handed to a new worker, and returns it.
function shared.pull(number)
  local job, old_jobs = old.jobs.find(number), require('migrate.old_jobs')
  local lane = job and job.lane and old.lanes.find(job.lane)
  if not (lane and lane.broker) or job.state == 'running' or (job.retry and old_jobs.is_running(job.id)) then return end
  -- The broker decides the order, so the lane may keep its old id.
  local tier, age = old.tenants.find(lane.tenant).tier or false, math.max(store.now - number / 100, 0)
  local description =
    { lane.id, lane.tenant, lane.queue, lane.task, 0, false, tier, age, lane.shape or false, lane.groups or false }
  require('migrate.moving').job(number, job, description)
  old_jobs.commit()
  return require('lib.jobs').find(number)
end

-- An old worker that files a message anew, and then hands it back, leaves the broker's copy with its earlier number.
local function drop_later_jobs(id, number)
  local old_jobs = require('migrate.old_jobs')
  for _, other in ipairs(old_jobs.with_id(id)) do shared.pull(other) end
  old_jobs.drop_refiled(id, old.microseconds(number), math.huge)
end

-- The answer for a message from the broker whose job format 2 does not have, if format 1 knows better.
function shared.answer(number, id)
  if call('HEXISTS', prefix .. 'jobs', number) == 1 then return { 'keep', RECHECK } end
  if call('EXISTS', prefix .. 'withdrawn:' .. number, prefix .. 'revoked:id:' .. id) > 0 then
    return { 'cancelled', 'revoked' }
  end
  local done = call('GET', prefix .. 'done:' .. id)
  local state, _, _, _, finished_number = unpack(done and cmsgpack.unpack(done) or NONE)
  if finished_number == number then return state == 'CANCELLED' and { 'cancelled', 'revoked' } or { 'duplicate' } end
  if store.upgrading and tonumber(number) then drop_later_jobs(id, number) end
  -- Its attempt may have died. The job that is filed for it takes over the checkpoint under this number.
  local key = require('lib.jobs').checkpoint_key(number)
  local stray = records.prefix .. shared.stray_checkpoint(id)
  if call('COPY', prefix .. 'checkpoint:' .. id, key) + call('COPY', stray, key) > 0 then
    call('PERSIST', key)
    require('lib.lapses').put('@checkpoint:' .. number, store.now + DAY, '')
  end
end

-- As `lib.reasons` gives it.
function shared.status(id)
  local job
  for _, number in ipairs(require('migrate.old_jobs').with_id(id)) do
    local candidate = old.jobs.find(number)
    if not job or candidate.state == 'running' then job = candidate end
  end
  if not job then
    local done = not require('lib.finished').read(id) and call('ZSCORE', prefix .. 'finished', id)
      and call('GET', prefix .. 'done:' .. id)
    local state, queue, tenant, task = unpack(done and cmsgpack.unpack(done) or NONE)
    return state and { state = state, queue = queue, tenant = tenant, task = task }
  end
  local lane = old.lanes.find(job.lane)
  local status = { state = 'RUNNING', queue = lane.queue, tenant = lane.tenant, task = lane.task }
  if job.state == 'running' then return status end
  local countdown = job.state == 'scheduled' and job.place / 100 > store.now and job.place / 100 - store.now or nil
  local paused = not countdown and require('lib.controls').covering('paused', lane.tenant, lane.queue, lane.task) or nil
  status.state = job.retry and 'SCHEDULED_FOR_RETRY' or countdown and 'SCHEDULED' or 'PENDING'
  status.reason, status.countdown, status.limit =
    countdown and 'countdown' or paused and 'paused' or 'queued', countdown, paused
  return status
end

return shared
