#!lua flags=allow-oom
-- Cancels the jobs that carry any of some marks, now or when they are sent.
--
-- request: { marks, cursor }; a mark is "id:<task id>" or "stamp:<digest>"
-- Returns { found, cursor, queues with endings }. `found` has, for each mark that is done with,
-- 'cancelled', 'finished' or 'unknown'. The next mark is carried on from the cursor.
--@include cancelling
--@include turns

local marks, cursor = unpack(request)
local found, budget = {}, 50

while #found < #marks and budget > 0 do
  local mark, resumed = marks[#found + 1], cursor ~= '0'
  call('SET', prefix .. 'revoked:' .. mark, '1', 'PX', REVOKE_TTL)
  local page = call('SSCAN', prefix .. 'live:' .. mark, cursor, 'COUNT', '50')
  for _, number in ipairs(page[2]) do
    local job = fetch(jobs, number)
    if job.lane then withdraw(number, job, fetch(lanes, job.lane)) end
  end
  cursor, budget = page[1], budget - max(#page[2], 1)
  if cursor == '0' then
    found[#found + 1] = (resumed or page[2][1]) and 'cancelled'
      or call('EXISTS', prefix .. 'done:' .. mark:sub(#'id:' + 1)) == 1 and 'finished'
      or 'unknown'
  end
end
visit_all_due(8)
commit()
return encode({ found, cursor, touched_queues() })
