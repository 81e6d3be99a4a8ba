-- A job is one send of a task. It waits in a lane, or runs under a worker's `ticket`, until it ends.
-- One that was claimed `ahead` pays for its worker time only as it ends, since it may first wait for a slot. Its
-- `rates` stand for the windows that charged it, if any did.
--
-- job.extra has what few jobs need:
--   costs, stamps, retry, expires  from the sender
--   body                           the key of a message that is too large to pass through a script
--   twin                           another live job had its task id first
--   checkpoint                     it has one, under a key of its own
--   key, renamed                   see `lib.keys`
--   kept                           a failure's record has taken over its message and checkpoint
--   charged                        what each rate limit charged this run
--   preemptible, preempted_for, preemptions   see `worker/preempt`
--   postponed                      how often the task has raised RetryAfter
--   slots                          the concurrency limits whose slots it has
--   retry_job, after               the retry that it has sent; in that one, its place once this has settled
--   deaths, shared, alone          see `lib.outcomes`
--   redelivered, put_back, revoked, stale, too_costly, recheck   what else has happened to it
--   back_at, refusals, refused_at, refused_by   in the broker backlog, how a gate sent it back
local records = require('lib.records')

local call, prefix, work = redis.call, records.prefix, records.work
local NO_EXTRA = {}
local jobs = { NO_EXTRA = NO_EXTRA }

local function decode(packed)
  local id, lane, place, deliveries, worker, ticket, started, group, extra, ahead, rates = cmsgpack.unpack(packed)
  return {
    id = id,
    lane = lane,
    place = place,
    deliveries = deliveries,
    worker = worker,
    ticket = ticket,
    started = started,
    group = group,
    extra = extra or NO_EXTRA,
    ahead = ahead,
    rates = rates,
  }
end

local function encode(job)
  return cmsgpack.pack(
    job.id,
    job.lane,
    job.place,
    job.deliveries,
    job.worker,
    job.ticket,
    job.started,
    job.group,
    job.extra ~= NO_EXTRA and job.extra or nil,
    job.ahead,
    job.rates
  )
end

local job_kind = records.new_kind(work, 'j', decode, encode)

function jobs.find(number)
  return records.get(job_kind, number)
end

function jobs.save(number, job)
  records.put(job_kind, number, job)
end

function jobs.note(number, job, field, value)
  if job.extra == NO_EXTRA then job.extra = {} end
  job.extra[field] = value
  jobs.save(number, job)
end

-- The message, or '' if it is under a key of its own or in the broker.
function jobs.message(number)
  return records.read(work, 'm' .. number) or ''
end

function jobs.checkpoint_key(number)
  return prefix .. 'checkpoint:' .. number
end

-- Makes the job findable by its task id and stamps, and has it expire on time.
function jobs.index(number, job, lane)
  local field, extra = 'i' .. job.id, job.extra
  if records.read(work, field) then
    jobs.note(number, job, 'twin', true)
    call('SADD', prefix .. 'live:id:' .. job.id, number)
  else
    records.write(work, field, number)
  end
  for _, stamp in ipairs(extra.stamps or NO_EXTRA) do
    call('SADD', prefix .. 'live:' .. stamp, number)
  end
  if extra.expires then jobs.set_expiry(number, job, lane) end
end

function jobs.set_expiry(number, job, lane)
  require('lib.timers').set(lane.tenant, 'x' .. number, job.extra.expires)
  require('lib.notices').wake(lane.queue)
end

function jobs.unindex(number, job, lane)
  local extra = job.extra
  if extra.twin then
    call('SREM', prefix .. 'live:id:' .. job.id, number)
  else
    records.write(work, 'i' .. job.id, false)
  end
  if extra == NO_EXTRA then return end
  for _, stamp in ipairs(extra.stamps or NO_EXTRA) do
    call('SREM', prefix .. 'live:' .. stamp, number)
  end
  if extra.expires then require('lib.timers').unset(lane.tenant, 'x' .. number) end
  if extra.checkpoint and not extra.kept then call('UNLINK', jobs.checkpoint_key(number)) end
  if extra.key then require('lib.keys').leave(number, extra.key) end
end

-- A page of the live jobs that have this task id, and the cursor for the next page, or false after the last.
function jobs.page_with_id(id, cursor)
  local following, numbers = unpack(call('SSCAN', prefix .. 'live:id:' .. id, cursor or '0', 'COUNT', '50'))
  numbers[#numbers + 1] = not cursor and records.read(work, 'i' .. id) or nil
  return numbers, following ~= '0' and following
end

function jobs.erase_message(number, body)
  if body then call('UNLINK', prefix .. body) end
  records.write(work, 'm' .. number, false)
end

function jobs.erase(number, job)
  records.put(job_kind, number, false)
  if not job.extra.kept then jobs.erase_message(number, job.extra.body) end
end

return jobs
