-- Walking the jobs of a scope, by queue, task, tenant and lane, and then in each lane's order.
local records, lanes = require('lib.records'), require('lib.lanes')

local call, TENANT_DIGITS = redis.call, 8
local listing = {}

local function first_between(key, low, high)
  return call('ZRANGE', key, low, high, 'BYLEX', 'LIMIT', '0', '1')[1]
end

-- The lane that a member of a catalogue stands for.
local function lane_of(member, queue, task)
  local id = member:sub(#lanes.catalogue_prefix(queue, task) + TENANT_DIGITS + 1)
  return lanes.find(id:sub(1, lanes.DIGEST) .. queue .. id:sub(lanes.DIGEST + 1))
end

-- The catalogue's next member in the queue, from `low` on, that may be the scope's. `step()` says whether to go on.
-- Returns false and where it stopped if it had to stop.
function listing.next_lane(key, queue, scope, low, step)
  while step() do
    local task = scope.task
    if not task then
      local member = first_between(key, low, '(' .. queue .. '\1')
      if not member then return end
      task = member:match('^%Z*%z(%Z*)')
    end
    local start = lanes.catalogue_prefix(queue, task, scope.tenant)
    local is_inside = low:sub(2, #start + 1) == start
    local member = first_between(key, is_inside and low or '[' .. start, '(' .. start .. '\255')
    if member then return member, lane_of(member, queue, task) end
    if scope.task then return end
    low = '[' .. queue .. '\0' .. task .. '\1'
  end
  return false, low
end

-- The rank just after this job, which may have left the lane since. Equal places sort by number as text, and the
-- numbers of jobs from format 1 are shorter.
local function rank_after(key, place, number)
  local low, high = call('ZCOUNT', key, '-inf', '(' .. place), call('ZCOUNT', key, '-inf', place)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if call('ZRANGE', key, middle, middle)[1] <= number then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

-- Up to `most` numbers of the lane's scheduled jobs, or of its others, that follow the job at `place`.
function listing.jobs(lane, scheduled, place, number, most)
  local key, found, fields = lanes.key(lane), {}, {}
  local from, first_blocked = place and rank_after(key, place, number) or 0, lane.waiting + lane.scheduled
  local spans = scheduled and { { lane.waiting, first_blocked } }
    or { { 0, lane.waiting }, { first_blocked, first_blocked + lane.blocked } }
  for _, span in ipairs(spans) do
    local start = math.max(span[1], from)
    local stop = math.min(span[2], start + most - #found)
    if stop > start then
      for _, each in ipairs(call('ZRANGE', key, start, stop - 1)) do
        found[#found + 1], fields[#found + 1] = each, 'j' .. each
      end
    end
  end
  if fields[2] then records.prefetch(records.work, fields) end
  return found
end

function listing.catalogue(name)
  return records.prefix .. 'catalogue:' .. name
end

return listing
