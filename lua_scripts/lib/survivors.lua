-- Which job a duplicate merges into. It is apart from `lib.keys`, so that asking loads none of the scheduler.
local records, jobs = require('lib.records'), require('lib.jobs')

local function has_started(job)
  return job.worker or job.extra.redelivered or job.extra.retry
end

-- The job that a send with this key would be a duplicate of, and its number.
local function find(key)
  local number = key.merges and records.read(records.work, 'k' .. key.id)
  local job = number and jobs.find(number)
  if job and not job.extra.revoked and (key.merges == 'end' or not has_started(job)) then return job, number end
end

return { has_started = has_started, find = find }
