#!lua flags=allow-oom
-- Turns failures into new jobs, or only drops them. Each is taken at most once, and a resend gets the same answer.
--
-- request: { caller's token, { job, new task id or false to discard, the key of a large message or false }, ... }
-- ARGV[3:] the new messages
-- Returns the numbers of the failures that this caller took.
local records, store, lapses = require('lib.records'), require('lib.store'), require('lib.lapses')
local lanes, jobs, failures = require('lib.lanes'), require('lib.jobs'), require('lib.failures')

local token, entries = unpack(cmsgpack.unpack(ARGV[1]))
local RESEND_MEMORY = 60000

local function revive(old_number, failure, id, body, message)
  local lane, place = lanes.make(failure.lane.id, failure.lane), lanes.next_place()
  local number, key = string.format('%d', place), failure.key
  local extra = { costs = failure.costs, stamps = failure.stamps, body = body or nil }
  local job = { id = id, lane = lane.id, place = place, deliveries = failure.deliveries, extra = extra }
  if body then
    redis.call('PERSIST', records.prefix .. body)
  else
    records.write(records.work, 'm' .. number, message)
  end
  extra.checkpoint = failure.checkpoint
    and redis.call('COPY', jobs.checkpoint_key(old_number), jobs.checkpoint_key(number)) == 1
  if key then
    -- Somebody asked for just this task, so it merges with no other.
    extra.key = { id = key.id, kind = key.kind, holds = key.holds }
    require('lib.keys').join(number, job, key.held and old_number)
  end
  jobs.save(number, job)
  jobs.index(number, job, lane)
  lanes.add(lane, number, job.place)
end

local receipt = lapses.get('y' .. token)
if receipt then return receipt end

local taken = {}
for index, entry in ipairs(entries) do
  local number, id, body = unpack(entry)
  local failure = failures.find(number)
  if failure then
    if id then revive(number, failure, id, body, ARGV[index + 2]) end
    failures.drop(number)
    taken[#taken + 1] = number
  elseif body then
    redis.call('UNLINK', records.prefix .. body)
  end
end
lapses.put('y' .. token, store.now + RESEND_MEMORY, cmsgpack.pack(taken))
records.commit()
return cmsgpack.pack(taken)
