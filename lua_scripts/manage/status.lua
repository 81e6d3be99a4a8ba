#!lua flags=allow-oom
-- Where one task is, and why it waits. Changes nothing.
--
-- request: { task id }
-- Returns false if the id is unknown, else as `lib.reasons` does.
local jobs, lanes, finished = require('lib.jobs'), require('lib.lanes'), require('lib.finished')

local id, job = cmsgpack.unpack(ARGV[1])[1], nil
for _, number in ipairs(jobs.with_id(id)) do
  local candidate = jobs.find(number)
  if not job or candidate.worker then job = candidate end
end
local in_format_1 = not job and require('lib.store').upgrading and require('migrate.jobs').status(id)
return cmsgpack.pack(job and require('lib.reasons')(job, lanes.find(job.lane)) or in_format_1 or finished.find(id)
  or false)
