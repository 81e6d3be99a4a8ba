#!lua flags=allow-oom
-- Counts one task's jobs in some of its lanes of one queue. Changes nothing.
--
-- request: { 'waiting' or 'scheduled', queue, task, tenant or false, the last member counted or false }
-- Returns { the count, the last member counted or false at the end }.
local lanes, listing = require('lib.lanes'), require('lib.listing')

local part, queue, task, tenant, last = unpack(cmsgpack.unpack(ARGV[1]))
local MOST_LANES = 200
local start = lanes.catalogue_prefix(queue, task, tenant)
local low, high = last and '(' .. last or '[' .. start, '(' .. start .. '\255'
local members = redis.call('ZRANGE', listing.catalogue(part), low, high, 'BYLEX', 'LIMIT', '0', MOST_LANES)

local count = 0
for _, member in ipairs(members) do
  local lane = listing.lane_of(member, queue, task)
  if (tenant or lane.tenant) == lane.tenant then
    count = count + (part == 'scheduled' and lane.scheduled or lane.waiting + lane.blocked)
  end
end
return cmsgpack.pack({ count, members[MOST_LANES] or false })
