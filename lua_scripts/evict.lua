#!lua flags=allow-oom
-- Takes one page of waiting and scheduled jobs out of some lanes.
--
-- request: { lane ids, how }
--   'cancel'   each ends as cancelled
--   'release'  each message in Redis is handed over, to be published to the broker
--   'forget'   records of broker messages that are long overdue are dropped
-- Returns { lanes emptied, jobs taken, queues with endings }.
--@include cancelling
--@include turns

local ids, how = unpack(request)
local OVERDUE = 300000
local emptied, taken, budget = 0, 0, 50

local function evict(number, job, lane)
  if how == 'cancel' then
    withdraw(number, job, lane)
  elseif how == 'release' and not lane.broker then
    take(number, job, lane)
    unindex(number, job, lane)
    hand_over(number, job, lane, 'released')
    defer('DEL', prefix .. 'checkpoint:' .. job.id)
    touched[lane.queue] = true
  elseif how == 'forget' and lane.broker and (job.back_at or job.place / 100) < now - OVERDUE then
    take(number, job, lane)
    unindex(number, job, lane)
    erase(number)
  else
    return 0
  end
  return 1
end

while emptied < #ids and budget > 0 do
  local lane, before = fetch(lanes, ids[emptied + 1]), taken
  local page = lane and call('ZRANGE', prefix .. 'lane:' .. lane.id, '0', budget - 1) or NONE
  -- From the back, so that the lane's first job changes only once.
  for index = #page, 1, -1 do taken = taken + evict(page[index], fetch(jobs, page[index]), lane) end
  if #page < budget or taken == before then emptied = emptied + 1 end
  budget = budget - #page - 1
end
visit_all_due(8)
commit()
return encode({ emptied, taken, touched_queues() })
