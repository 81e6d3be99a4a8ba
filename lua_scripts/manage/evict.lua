#!lua flags=allow-oom
-- Takes one page of waiting and scheduled jobs out of those of some lanes that fall in a scope.
--
-- request: { lane ids, scope, how }
--   'count'    nothing is changed
--   'cancel'   each ends as cancelled
--   'release'  each message in Redis is handed over, to be published to the broker
--   'forget'   records of broker messages that are long overdue are dropped
-- Returns { lanes emptied, jobs taken, queues with endings }.
local records, store, covers = require('lib.records'), require('lib.store'), require('lib.scopes')
local lanes, jobs, endings = require('lib.lanes'), require('lib.jobs'), require('lib.endings')

local ids, scope, how = unpack(cmsgpack.unpack(ARGV[1]))
local OVERDUE = 300000
local emptied, taken, budget = 0, 0, 50

local function evict(number, job, lane)
  local in_broker = lane.kind == 'broker'
  if how == 'cancel' then
    endings.withdraw(number, job, 'revoked')
  elseif
    how == 'release' and not in_broker
    or how == 'forget' and in_broker and (job.extra.back_at or job.place / 1000) < store.now - OVERDUE
  then
    lanes.remove(lanes.open(lane.id), number, job)
    jobs.unindex(number, job, lane)
    if in_broker then
      jobs.erase(number, job)
    else
      endings.add(number, job, lane, 'released')
    end
  else
    return 0
  end
  return 1
end

-- Workers give back what they have claimed ahead and not started, and that is then cancelled.
local function clear_ahead(lane)
  if lane.running > 0 and require('lib.tenants').of(lane).ahead then
    lanes.open(lane.id).cleared_at = store.now
    require('lib.terms').announce_change()
  end
end

while emptied < #ids and budget > 0 do
  local lane, before, page = lanes.find(ids[emptied + 1]), taken, {}
  if covers(scope, lane) and how == 'count' then
    taken = taken + lane.waiting + lane.scheduled + lane.blocked
  elseif covers(scope, lane) then
    if how == 'cancel' then clear_ahead(lane) end
    page = redis.call('ZRANGE', lanes.key(lane), '0', budget - 1)
  end
  -- From the back, so that the lane's first job changes only once.
  for index = #page, 1, -1 do
    taken = taken + evict(page[index], jobs.find(page[index]), lane)
  end
  if #page < budget or taken == before then emptied = emptied + 1 end
  budget = budget - #page - (page[1] and 1 or 0)
end
require('lib.agenda').catch_up(8)
records.commit()
return cmsgpack.pack({ emptied, taken, endings.queue_names() })
