#!lua flags=allow-oom
-- Erases the ended jobs whose results are written, and lends out the next page of them.
-- If the borrower dies, the loan runs out and another writes the results.
--
-- request: { queue, job numbers that are written, loan in milliseconds }
-- Returns { endings, whether some wait for an attempt to stop }, then each ending's message or ''.
--   endings  { job, task id, task name, verdict, detail }
--@include jobs

local name, written, loan = unpack(request)
local key, RECHECK = prefix .. 'endings:' .. name, 50

for _, number in ipairs(written) do
  if call('ZREM', key, number) == 1 then
    local queue = change_queue(name)
    queue.endings = queue.endings > 1 and queue.endings - 1 or nil
    erase(number)
  end
end

-- The attempt that sent a retry still has to store RETRY, which must not land on top of REVOKED.
local function still_runs(id)
  for _, number in ipairs(call('SMEMBERS', prefix .. 'live:id:' .. id)) do
    if fetch(jobs, number).state == 'running' then return true end
  end
end

local reply, endings, postponed, bytes = { false }, {}, false, 0
for _, number in ipairs(call('ZRANGE', key, '-inf', now, 'BYSCORE', 'LIMIT', '0', '100')) do
  local job = fetch(jobs, number)
  if still_runs(job.id) then
    defer('ZADD', key, now + RECHECK, number)
    postponed = true
  elseif bytes < 1048576 then
    defer('ZADD', key, now + loan, number)
    endings[#endings + 1] = { number, job.id, job.task, job.verdict, job.detail or false }
    reply[#reply + 1] = call('HGET', prefix .. 'messages', number) or ''
    bytes = bytes + #reply[#reply]
  end
end
commit()
reply[1] = encode({ endings, postponed })
return reply
