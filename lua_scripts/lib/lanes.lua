-- A lane has the jobs that face the same gates, in the order of their places. A job's place is when it becomes
-- due, in microseconds. Those from `lane.due` on are scheduled, so a countdown ends with no job being moved.
--
-- lane.kind    'broker' if the broker has its messages; 'alone' for suspects of a worker's death
-- lane.head    its first waiting job, whose place is `place`
-- lane.listed  the place under which it is indexed
-- lane.gate    where it is parked; `rank` and `turn` belong to `lib.lines` and `lib.turns`
local records, store, tenants = require('lib.records'), require('lib.store'), require('lib.tenants')

local call, prefix = redis.call, records.prefix
-- The indexes are for people, so they may lag by this many microseconds.
local LISTING_LAG = 1e6
-- A place that never becomes due.
local lanes = { NO_PLACE = 9e15 }

local function decode(packed, id)
  local queue, tenant, task, priority, waiting, held, scheduled, running, head, place, listed, due, gate, rank, turn,
    shape, groups, kind = cmsgpack.unpack(packed)
  return {
    id = id, queue = queue, tenant = tenant, task = task, priority = priority, waiting = waiting, held = held,
    scheduled = scheduled, running = running, head = head, place = place, listed = listed, due = due, gate = gate,
    rank = rank, turn = turn, shape = shape, groups = groups, kind = kind,
  }
end

local function encode(lane)
  return cmsgpack.pack(
    lane.queue, lane.tenant, lane.task, lane.priority, lane.waiting, lane.held, lane.scheduled, lane.running,
    lane.head, lane.place, lane.listed, lane.due, lane.gate, lane.rank, lane.turn, lane.shape, lane.groups, lane.kind
  )
end

local lane_kind = records.new_kind(records.work, 'l', decode, encode)

function lanes.find(id)
  return records.get(lane_kind, id)
end

function lanes.open(id)
  local lane = records.get(lane_kind, id)
  if lane then lane_kind.changed[id] = true end
  return lane
end

-- Opens the lane, and makes it if need be. `like` has its queue, tenant, task, priority, shape and groups.
function lanes.make(id, like, kind)
  local lane = records.get(lane_kind, id) or {
    id = id, queue = like.queue, tenant = like.tenant, task = like.task, priority = like.priority,
    shape = like.shape or nil, groups = like.groups or nil, kind = kind, waiting = 0, held = 0, scheduled = 0, running = 0,
  }
  records.put(lane_kind, id, lane)
  return lane
end

function lanes.key(lane)
  return prefix .. 'lane:' .. lane.id
end

-- The latest place that is due.
function lanes.horizon()
  return math.max(math.floor(store.now * 1000), store.sequence)
end

function lanes.next_place()
  store.sequence = lanes.horizon() + 1
  return store.sequence
end

function lanes.place_after(milliseconds)
  return math.max(math.ceil((store.now + milliseconds) * 1000), lanes.horizon() + 1)
end

function lanes.is_scheduled(lane, job)
  return lane.due ~= nil and job.place >= lane.due
end

local function set_head(lane, head, place)
  local had_head = lane.head ~= nil
  if lane.turn then require('lib.starvation').release(lane) end
  lane.head, lane.place, lane.turn = head, place, nil
  if lane.kind == 'broker' then return end
  local lines = require('lib.lines')
  if not head then
    lines.leave(lane)
  elseif had_head then
    lines.reorder(lane)
  else
    lines.enter(lane)
  end
end

local function read_head(lane)
  if lane.waiting == 0 then return set_head(lane) end
  local first = call('ZRANGE', lanes.key(lane), '0', '0', 'WITHSCORES')
  set_head(lane, first[1], tonumber(first[2]))
end

local function count_waiting(lane, change)
  tenants.count(lane, 'waiting', change)
  if lane.gate then tenants.count(lane, 'held', change) end
end

local function set_due(lane, place)
  lane.due = place
  if place and place < lanes.NO_PLACE then
    require('lib.timers').set(lane.tenant, 'l' .. lane.id, place / 1000)
    require('lib.notices').wake(lane.queue)
  else
    require('lib.timers').unset(lane.tenant, 'l' .. lane.id)
  end
end

-- Counts as waiting the jobs whose countdown is over.
function lanes.mature(lane)
  if not lane.due or lane.due > lanes.horizon() then return end
  local key, horizon = lanes.key(lane), string.format('%d', lanes.horizon())
  local count = call('ZCOUNT', key, string.format('%d', lane.due), horizon)
  set_due(lane, tonumber(call('ZRANGE', key, '(' .. horizon, '+inf', 'BYSCORE', 'LIMIT', '0', '1', 'WITHSCORES')[2]))
  tenants.count(lane, 'scheduled', -count)
  count_waiting(lane, count)
  if count > 0 and not lane.head then read_head(lane) end
end

function lanes.add(lane, number, place)
  if lane.due then lanes.mature(lane) end
  call('ZADD', lanes.key(lane), string.format('%d', place), number)
  if place > store.sequence and place > lanes.horizon() then
    tenants.count(lane, 'scheduled', 1)
    if not lane.due or place < lane.due then set_due(lane, place) end
    return
  end
  count_waiting(lane, 1)
  if not lane.head or place < lane.place or (place == lane.place and number < lane.head) then
    set_head(lane, number, place)
  end
end

function lanes.remove(lane, number, job)
  call('ZREM', lanes.key(lane), number)
  if lanes.is_scheduled(lane, job) then
    tenants.count(lane, 'scheduled', -1)
    if lane.scheduled == 0 then set_due(lane) end
    return
  end
  count_waiting(lane, -1)
  if job.extra.back_at then tenants.count(lane, 'held', -1) end
  if lane.head == number then read_head(lane) end
end

function lanes.move(lane, number, job, place)
  lanes.remove(lane, number, job)
  job.place = place
  lanes.add(lane, number, place)
end

-- Takes out the first `count` jobs. `following` is the job after them, and `place` is its place.
function lanes.remove_first(lane, count, following, place)
  call('ZREMRANGEBYRANK', lanes.key(lane), '0', string.format('%d', count - 1))
  count_waiting(lane, -count)
  if lane.waiting > 0 then set_head(lane, following, place) else set_head(lane) end
end

-- Indexes the lane under its oldest waiting job.
function lanes.list(lane)
  lane.listed = lane.place or lanes.NO_PLACE
  local score = string.format('%d', lane.listed)
  call('ZADD', prefix .. 'lanes:queue:' .. lane.queue, score, lane.id)
  call('ZADD', prefix .. 'lanes:tenant:' .. lane.tenant, score, lane.id)
end

records.before_commit(function()
  for id in pairs(lane_kind.changed) do
    local lane = lane_kind.rows[id]
    local place = lane.place or lanes.NO_PLACE
    if tenants.size(lane) == 0 then
      lane_kind.rows[id] = false
      call('ZREM', prefix .. 'lanes:queue:' .. lane.queue, id)
      call('ZREM', prefix .. 'lanes:tenant:' .. lane.tenant, id)
      if tenants.size(tenants.of(lane)) == 0 then tenants.linger(lane.tenant) end
    elseif not lane.listed or place < lane.listed or place > lane.listed + LISTING_LAG then
      lanes.list(lane)
    end
  end
end)

return lanes
