-- Workers joining and leaving, and the policy in force for each queue.
--
-- Of the policies that have a live worker on a queue, the one that appeared last holds for that queue, task by
-- task. With no live worker, the last one stays.
--
-- The hash `groups` has each group's policy, queues and number of workers. `policies` has when each first appeared
-- (`since`), when it lost its last worker (`left`), and when it got one again (`back`).
local records, store = require('lib.records'), require('lib.store')
local queues, policies = require('lib.queues'), require('lib.policies')

local call, pack, unpack_all, prefix = redis.call, cmsgpack.pack, cmsgpack.unpack, records.prefix
local GROUPS, POLICIES = prefix .. 'groups', prefix .. 'policies'
-- A policy keeps its age through a restart of its last worker.
local POLICY_MEMORY = 86400000
local fleet = {}

local function read_all(key)
  local flat, rows = call('HGETALL', key), {}
  for index = 1, #flat, 2 do
    rows[flat[index]] = unpack_all(flat[index + 1])
  end
  return rows
end

function fleet.has_policy(digest)
  return call('HEXISTS', POLICIES, digest) == 1
end

-- `entries` is a flat list of names and packed entries.
function fleet.add_policy(digest, entries)
  records.call_in_chunks('HSET', prefix .. 'policy:' .. digest, entries)
  call('HSET', POLICIES, digest, pack({ since = store.now }))
end

local function retire_policies(known, groups)
  local live, retention = {}, {}
  for _, group in pairs(groups) do
    live[group.policy] = true
  end
  for digest, policy in pairs(known) do
    if live[digest] then
      local own = require('lib.rules').decode(call('HGET', prefix .. 'policy:' .. digest, 'rules')).retention
      for index, figure in ipairs(unpack_all(own)) do
        retention[index] = math.max(retention[index] or 0, figure)
      end
    end
    if live[digest] or not policy.left then
      policy.back = live[digest] and policy.left and store.now or policy.back
      policy.left = not live[digest] and store.now or nil
      call('HSET', POLICIES, digest, pack(policy))
    elseif policy.left < store.now - POLICY_MEMORY then
      call('HDEL', POLICIES, digest)
      call('UNLINK', prefix .. 'policy:' .. digest)
    end
  end
  if retention[1] then records.write(records.meta, 'retention', pack(retention)) end
end

local function elect(queue, groups, known, texts)
  local digests, seen = {}, {}
  for id in pairs(queue.shares) do
    local digest = groups[id].policy
    if not seen[digest] then
      digests[#digests + 1], seen[digest] = digest, true
    end
  end
  table.sort(digests, function(one, other)
    return known[one].since > known[other].since or (known[one].since == known[other].since and one < other)
  end)
  local newest = digests[1]
  if newest then
    texts[newest] = texts[newest] or call('HGET', prefix .. 'policy:' .. newest, 'rules')
    queue.limits = policies.entry(newest, 'queue:' .. queue.name)
    local has_changed = table.concat(digests) ~= table.concat(queue.policies)
    queue.policies = digests
    records.write(records.meta, 'r' .. queue.name, texts[newest])
    return has_changed
  end
  records.write(records.meta, 'r' .. queue.name, false)
end

local function find_peers(groups)
  local serving = {}
  for id, group in pairs(groups) do
    for _, name in ipairs(group.queues) do
      serving[name] = serving[name] or {}
      serving[name][id] = true
    end
  end
  for id, group in pairs(groups) do
    local peers, seen = {}, { [id] = true }
    for _, name in ipairs(group.queues) do
      for other in pairs(serving[name]) do
        if not seen[other] then
          peers[#peers + 1], seen[other] = other, true
        end
      end
    end
    queues.open_group(id).peers = peers
  end
end

-- A group has come or gone.
local function reorganise(names)
  local groups, known, texts, has_changed = read_all(GROUPS), read_all(POLICIES), {}, false
  for _, name in ipairs(names) do
    has_changed = elect(queues.open(name), groups, known, texts) or has_changed
  end
  find_peers(groups)
  retire_policies(known, groups)
  if has_changed then call('HINCRBY', records.meta.key, 'version', '1') end
end

function fleet.join(id, digest, names, strict_order, by_time)
  local packed = call('HGET', GROUPS, id)
  local group = packed and unpack_all(packed) or { policy = digest, queues = names, workers = 0 }
  group.workers = group.workers + 1
  call('HSET', GROUPS, id, pack(group))
  if packed then return end
  queues.open_group(id).by_time = by_time and not strict_order
  for index, name in ipairs(names) do
    local queue = queues.open(name)
    queue.shares[id] = not names[2] and {}
      or {
        member = name,
        rank = strict_order and index or nil,
        clock = 0,
        mark = 0,
        running = 0,
        weight = 1,
        band = 0,
        turn = 0,
      }
  end
  reorganise(names)
  for _, name in ipairs(names) do
    queues.update_shares(queues.open(name))
  end
end

function fleet.leave(id)
  local group = unpack_all(call('HGET', GROUPS, id))
  group.workers = group.workers - 1
  for _, name in ipairs(group.queues) do
    require('lib.notices').wake(name)
  end
  if group.workers > 0 then return call('HSET', GROUPS, id, pack(group)) end
  call('HDEL', GROUPS, id)
  for _, name in ipairs(group.queues) do
    local queue = queues.open(name)
    queue.shares[id].in_line, queue.shares[id] = false, nil
  end
  queues.delete_group(id)
  reorganise(group.queues)
end

return fleet
