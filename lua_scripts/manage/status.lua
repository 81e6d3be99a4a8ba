#!lua flags=allow-oom
-- Where one task is, and why it waits. Changes nothing.
--
-- request: { task id, the cursor among the jobs with that id, or false }
-- Returns { false if the id is unknown, else as `lib.reasons` does; the cursor if one that runs may be further on }.
local jobs, lanes, finished = require('lib.jobs'), require('lib.lanes'), require('lib.finished')

local id, cursor = unpack(cmsgpack.unpack(ARGV[1]))
local numbers, following = jobs.page_with_id(id, cursor)
local job
for _, number in ipairs(numbers) do
  local candidate = jobs.find(number)
  if not job or candidate.worker then job = candidate end
end
local status = job and require('lib.reasons')(job, lanes.find(job.lane))
if not (status or cursor or following) then
  status = require('lib.store').upgrading and require('migrate.jobs').status(id) or finished.find(id)
end
return cmsgpack.pack({ status or false, not (job and job.worker) and following })
