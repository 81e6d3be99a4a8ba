#!lua flags=allow-oom
-- Erases the ended jobs whose results are written, and lends out the next page of them.
-- If the borrower dies, the loan runs out and another writes the results.
--
-- request: { queue, written, succeeded, loan in milliseconds }
--   written    numbers of jobs
--   succeeded  the same, of jobs whose success turned out to be stored
-- Returns { endings, whether some wait for an attempt to stop }, then each ending's message or ''.
--   endings  { job, task id, task name, verdict, detail, the key of a large message, renamed }
local records, store, jobs = require('lib.records'), require('lib.store'), require('lib.jobs')

local name, written, succeeded, loan = unpack(cmsgpack.unpack(ARGV[1]))
local call, key, RECHECK, MOST_BYTES = redis.call, records.prefix .. 'endings:' .. name, 50, 1048576

local function erase(number)
  local job = call('ZREM', key, number) == 1 and jobs.find(number)
  if job then
    store.endings = store.endings - 1
    jobs.erase(number, job)
  end
  return job
end

for _, number in ipairs(written) do
  erase(number)
end
for _, number in ipairs(succeeded) do
  local job, finished = erase(number), require('lib.finished')
  local record = job and finished.read(job.id)
  if record then finished.add(job.id, number, record, 'COMPLETED') end
  if job and job.extra.kept then require('lib.failures').drop(number) end
end
if call('EXISTS', key) == 0 then call('SREM', records.prefix .. 'endings', name) end

-- The attempt that sent a retry still has to store RETRY, which must not land on top of REVOKED.
-- One page will do: an id that dozens of tasks share has one result for all, in no order.
local function still_runs(id)
  for _, number in ipairs((jobs.page_with_id(id))) do
    if jobs.find(number).worker then return true end
  end
end

local reply, endings, postponed, bytes = { false }, {}, false, 0
for _, number in ipairs(call('ZRANGE', key, '-inf', store.now, 'BYSCORE', 'LIMIT', '0', '100')) do
  local job = jobs.find(number)
  local extra = job.extra
  if still_runs(job.id) then
    call('ZADD', key, math.floor(store.now + RECHECK), number)
    postponed = true
  elseif bytes < MOST_BYTES then
    call('ZADD', key, math.floor(store.now + loan), number)
    endings[#endings + 1] =
      { number, job.id, extra.task, extra.verdict, extra.detail or false, extra.body or false, extra.renamed or false }
    reply[#reply + 1] = jobs.message(number)
    bytes = bytes + (extra.body and MOST_BYTES / 8 or #reply[#reply])
  end
end
records.commit()
reply[1] = cmsgpack.pack({ endings, postponed })
return reply
