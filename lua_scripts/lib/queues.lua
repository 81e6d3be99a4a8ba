-- Queues, and the groups of workers that serve them. Workers with the same queues and policy are one group.
--
-- A queue is a line of `lib.fair`, whose accounts are its tenants' flows. So is a group of several queues,
-- whose accounts are the queues' `shares`.
--
-- queue.era       tells this record's clocks from those of an earlier one
-- queue.ready     for each tier, how many flows are in line
-- queue.sides     gates at which lanes wait for a particular kind of worker, each with its task
-- queue.policies  the digests of its live workers' policies, the newest first; `limits` are from that one
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')

local pack, unpack_all = cmsgpack.pack, cmsgpack.unpack
local LINE, QUEUE = 'dddddddd', 'dddddddddd'
local queues = {}

local function decode_queue(packed, name)
  local clock, wanted, seen_at, picked_at, size, weight, turn, estimate, running, era = struct.unpack(QUEUE, packed)
  local ready, shares, policies, limits, sides = unpack_all(packed:sub(81))
  return {
    name = name,
    key = records.prefix .. 'flows:' .. name,
    by_time = rules.of(name).by_time,
    clock = clock,
    wanted = wanted,
    seen_at = seen_at,
    picked_at = picked_at,
    size = size,
    weight = weight,
    turn = turn,
    estimate = estimate,
    running = running,
    era = era,
    ready = ready,
    shares = shares,
    policies = policies,
    limits = limits,
    sides = sides,
  }
end

local function encode_queue(queue)
  return struct.pack(
    QUEUE,
    queue.clock,
    queue.wanted,
    queue.seen_at,
    queue.picked_at,
    queue.size,
    queue.weight,
    queue.turn,
    queue.estimate,
    queue.running,
    queue.era
  ) .. pack(queue.ready, queue.shares, queue.policies, queue.limits, queue.sides)
end

local function decode_group(packed, id)
  local clock, wanted, seen_at, picked_at, size, weight, turn, estimate = struct.unpack(LINE, packed)
  local by_time, peers = unpack_all(packed:sub(65))
  return {
    id = id,
    key = records.prefix .. 'shares:' .. id,
    by_time = by_time,
    peers = peers,
    clock = clock,
    wanted = wanted,
    seen_at = seen_at,
    picked_at = picked_at,
    size = size,
    weight = weight,
    turn = turn,
    estimate = estimate,
  }
end

local function encode_group(group)
  return struct.pack(
    LINE,
    group.clock,
    group.wanted,
    group.seen_at,
    group.picked_at,
    group.size,
    group.weight,
    group.turn,
    group.estimate
  ) .. pack(group.by_time, group.peers)
end

local queue_kind = records.new_kind(records.meta, 'q', decode_queue, encode_queue)
local group_kind = records.new_kind(records.meta, 'p', decode_group, encode_group)

function queues.find(name)
  return records.get(queue_kind, name)
end

-- The queue, marked as changed.
function queues.open(name)
  local queue = records.get(queue_kind, name)
  if not queue then
    queue = decode_queue(struct.pack(QUEUE, 0, 0, 0, 0, 0, 0, 0, 10, 0, store.now) .. pack({}, {}, {}), name)
    redis.call('SADD', records.prefix .. 'queues', name)
  end
  records.put(queue_kind, name, queue)
  return queue
end

function queues.delete(name)
  records.put(queue_kind, name, false)
  redis.call('SREM', records.prefix .. 'queues', name)
end

function queues.find_group(id)
  return records.get(group_kind, id)
end

function queues.open_group(id)
  local group = records.get(group_kind, id)
    or decode_group(struct.pack(LINE, 0, 0, 0, 0, 0, 0, 0, 10) .. pack(true), id)
  records.put(group_kind, id, group)
  return group
end

function queues.delete_group(id)
  records.put(group_kind, id, false)
  redis.call('DEL', records.prefix .. 'shares:' .. id, records.prefix .. 'idle:' .. id)
end

-- The account of one queue in the group's line.
function queues.share(group, name)
  return queues.open(name).shares[group.id]
end

-- Brings the queue's place in each group's line up to date. It weighs as much as the tiers that wait in it.
function queues.update_shares(queue)
  local fair, weight, band
  for id, share in pairs(queue.shares) do
    if share.member then
      if not fair then
        local in_force, heaviest = rules.of(queue.name), 0
        fair, weight = require('lib.fair'), 0
        for name in pairs(queue.ready) do
          local own = rules.tier(in_force, name).weight
          weight, heaviest = weight + own, math.max(heaviest, own)
        end
        band = rules.band(in_force, heaviest)
      end
      local group, has_work = queues.open_group(id), queue.size > 0 or queue.sides ~= nil
      if weight > 0 then fair.reweigh(group, share, weight, share.rank or band) end
      if has_work and not share.in_line then fair.join(group, share, queues.share) end
      if share.in_line and not has_work then fair.leave(group, share) end
    end
  end
end

function queues.count_ready(queue, tier, change)
  local before = queue.ready[tier] or 0
  queue.ready[tier] = before + change > 0 and before + change or nil
  if before == 0 or before + change == 0 then queues.update_shares(queue) end
end

-- `task` is nil to remove the side.
function queues.set_side(queue, gate_id, task)
  local sides = queue.sides or {}
  sides[gate_id] = task
  queue.sides = next(sides) and sides or nil
  queues.update_shares(queue)
end

function queues.has_idle_worker(name)
  for id in pairs(queues.find(name).shares) do
    if redis.call('EXISTS', records.prefix .. 'idle:' .. id) == 1 then return true end
  end
end

return queues
