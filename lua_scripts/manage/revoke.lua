#!lua flags=allow-oom
-- Cancels the jobs that carry any of some marks, now or when they are sent.
--
-- request: { marks, cursor, the one tenant to reach or false }; a mark is "id:<task id>" or "stamp:<digest>"
-- Returns { found, cursor, queues with endings }. `found` has, for each mark that is done with,
-- 'cancelled', 'finished' or 'unknown'. The next mark is carried on from the cursor.
local records, jobs, endings = require('lib.records'), require('lib.jobs'), require('lib.endings')

local marks, cursor, tenant = unpack(cmsgpack.unpack(ARGV[1]))
local found, budget = {}, 50

while #found < #marks and budget > 0 do
  local mark, resumed = marks[#found + 1], cursor ~= '0'
  local id = mark:match('^id:(.*)')
  endings.remember_revoke(mark, tenant)
  local in_format_1 = not tenant and require('lib.store').upgrading and require('migrate.jobs').revoke(mark) or 0
  if in_format_1 == 'more' then break end
  local numbers
  cursor, numbers = unpack(redis.call('SSCAN', records.prefix .. 'live:' .. mark, cursor, 'COUNT', '50'))
  numbers[#numbers + 1] = id and records.read(records.work, 'i' .. id) or nil
  for _, number in ipairs(numbers) do
    local job = jobs.find(number)
    local lane = job.lane and require('lib.lanes').find(job.lane)
    if lane and (tenant or lane.tenant) == lane.tenant then endings.withdraw(number, job, 'revoked') end
  end
  budget = budget - math.max(#numbers + in_format_1, 1)
  if cursor == '0' then
    found[#found + 1] = (resumed or numbers[1] or in_format_1 > 0) and 'cancelled'
      or id and require('lib.finished').find(id) and 'finished'
      or 'unknown'
  end
end
require('lib.agenda').catch_up(8)
records.commit()
return cmsgpack.pack({ found, cursor, endings.queue_names() })
