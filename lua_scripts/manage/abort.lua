#!lua flags=allow-oom
-- Revokes those of some running jobs that fall in a scope.
--
-- request: { job numbers, scope, dry run }
-- Returns how many.
local records, covers = require('lib.records'), require('lib.scopes')
local lanes, jobs, endings = require('lib.lanes'), require('lib.jobs'), require('lib.endings')

local numbers, scope, dry_run = unpack(cmsgpack.unpack(ARGV[1]))
local aborted = 0
for _, number in ipairs(numbers) do
  local job = jobs.find(number)
  if job and job.worker and covers(scope, lanes.find(job.lane)) then
    if not dry_run then endings.withdraw(number, job, 'revoked') end
    aborted = aborted + 1
  end
end
records.commit()
return cmsgpack.pack(aborted)
