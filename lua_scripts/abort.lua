#!lua flags=allow-oom
-- Revokes those of some running jobs that fall in a scope.
--
-- request: { job numbers, scope, name }
-- Returns how many.
--@include cancelling

local numbers, scope, name = unpack(request)
local aborted = 0
for _, number in ipairs(numbers) do
  local job = fetch(jobs, number)
  local lane = job and job.state == 'running' and fetch(lanes, job.lane)
  if lane and lane[scope] == name then
    withdraw(number, job, lane)
    aborted = aborted + 1
  end
end
commit()
return encode(aborted)
