-- A lane has the jobs that face the same gates, in the order of their places. A job's place is when it becomes
-- due, in microseconds. Those from `lane.due` on are scheduled, so a countdown ends with no job being moved.
-- A job that waits for another job is blocked: it has NO_PLACE, and is to have `extra.after` once it is let go.
--
-- lane.kind    'broker' if the broker has its messages; 'alone' for suspects of a worker's death
-- lane.head    its first waiting job, whose place is `place`
-- lane.listed  the place under which it is indexed
-- lane.cleared_at  when it was last cleared while workers had some of its jobs ahead
-- lane.gate    where it is parked, and `woken_at` when it last left a gate;
--              `rank` and `turn` belong to `lib.lines` and `lib.turns`
local records, store, tenants = require('lib.records'), require('lib.store'), require('lib.tenants')

local call, prefix = redis.call, records.prefix
-- The indexes are for people, so they may lag by this many microseconds.
local LISTING_LAG = 1e6
-- A place that never becomes due.
local lanes = { NO_PLACE = 9e15 }
-- A lane's id is a digest of this length, its queue, and maybe its kind.
lanes.DIGEST = 16

local function decode(packed, id)
  local waiting, _, queue, tenant, task, priority, held, scheduled, blocked, running, head, place, listed, catalogued,
    due, gate, rank, turn, woken_at, shape, groups, kind, cleared_at =
    cmsgpack.unpack(packed)
  return {
    id = id,
    waiting = waiting,
    queue = queue,
    tenant = tenant,
    task = task,
    priority = priority,
    held = held,
    scheduled = scheduled,
    blocked = blocked,
    running = running,
    head = head,
    place = place,
    listed = listed,
    catalogued = catalogued,
    due = due,
    gate = gate,
    rank = rank,
    turn = turn,
    woken_at = woken_at,
    shape = shape,
    groups = groups,
    kind = kind,
    cleared_at = cleared_at,
  }
end

local function encode(lane)
  local takes_appends = lane.head and not (lane.gate or lane.due or lane.kind == 'alone') or false
  return cmsgpack.pack(
    lane.waiting,
    takes_appends,
    lane.queue,
    lane.tenant,
    lane.task,
    lane.priority,
    lane.held,
    lane.scheduled,
    lane.blocked,
    lane.running,
    lane.head,
    lane.place,
    lane.listed,
    lane.catalogued,
    lane.due,
    lane.gate,
    lane.rank,
    lane.turn,
    lane.woken_at,
    lane.shape,
    lane.groups,
    lane.kind,
    lane.cleared_at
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
  local lane = records.get(lane_kind, id)
    or {
      id = id,
      queue = like.queue,
      tenant = like.tenant,
      task = like.task,
      priority = like.priority,
      shape = like.shape or nil,
      groups = like.groups or nil,
      kind = kind,
      waiting = 0,
      held = 0,
      scheduled = 0,
      blocked = 0,
      running = 0,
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
  return lane.due ~= nil and job.place >= lane.due and job.place < lanes.NO_PLACE
end

local function set_head(lane, head, place)
  local had_head = lane.head ~= nil
  if lane.turn then require('lib.starvation').release(lane) end
  lane.head, lane.place, lane.turn = head, place, nil
  if lane.kind == 'broker' then return end
  if not head then
    require('lib.lines').leave(lane)
  elseif not had_head then
    require('lib.lines').enter(lane)
  elseif lane.rank then
    require('lib.lines').reorder(lane)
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
  if place then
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
  set_due(lane, tonumber(call('ZRANGE', key, '(' .. horizon, '(9e15', 'BYSCORE', 'LIMIT', '0', '1', 'WITHSCORES')[2]))
  tenants.count(lane, 'scheduled', -count)
  count_waiting(lane, count)
  if count > 0 and not lane.head then read_head(lane) end
end

function lanes.add(lane, number, place)
  if lane.due then lanes.mature(lane) end
  call('ZADD', lanes.key(lane), string.format('%d', place), number)
  if place == lanes.NO_PLACE then return tenants.count(lane, 'blocked', 1) end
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
  if job.place == lanes.NO_PLACE then return tenants.count(lane, 'blocked', -1) end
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
  if lane.waiting > 0 then
    set_head(lane, following, place)
  else
    set_head(lane)
  end
end

-- Indexes the lane under its oldest waiting job.
function lanes.list(lane)
  lane.listed = lane.place or lanes.NO_PLACE
  local score = string.format('%d', lane.listed)
  call('ZADD', prefix .. 'lanes:queue:' .. lane.queue, score, lane.id)
  call('ZADD', prefix .. 'lanes:tenant:' .. lane.tenant, score, lane.id)
end

-- Where a tenant's lanes for a task start in the catalogues, which sort by queue, task and tenant.
function lanes.catalogue_prefix(queue, task, tenant)
  return queue .. '\0' .. task .. '\0' .. (tenant and redis.sha1hex(tenant):sub(1, 8) or '')
end

-- `catalogue:waiting` and `catalogue:scheduled` have the lanes with such jobs, for listing them.
local function catalogue(lane)
  local before, now =
    lane.catalogued or 0, (lane.waiting + lane.blocked > 0 and 1 or 0) + (lane.scheduled > 0 and 2 or 0)
  if before == now then return end
  local member = lanes.catalogue_prefix(lane.queue, lane.task, lane.tenant)
    .. lane.id:sub(1, lanes.DIGEST)
    .. lane.id:sub(lanes.DIGEST + #lane.queue + 1)
  local function update(name, was, is)
    if is and not was then
      call('ZADD', prefix .. name, '0', member)
    elseif was and not is then
      call('ZREM', prefix .. name, member)
    end
  end
  update('catalogue:waiting', before % 2 == 1, now % 2 == 1)
  update('catalogue:scheduled', before >= 2, now >= 2)
  lane.catalogued = now
end

records.before_commit(function()
  for id in pairs(lane_kind.changed) do
    local lane = lane_kind.rows[id]
    catalogue(lane)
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
