#!lua flags=allow-oom
-- Renews a worker's lease, or ends it, and takes back the jobs of one worker whose lease ran out.
--
-- request: { worker, lease (0 to leave), record }; the record has `policy`, `queues`, `hostname` and `backlog`
-- ARGV[3]  the worker's policy, if it may not be stored yet
-- Returns false if the policy is needed, else { held, wait, policy version to apply, has endings, pauses }.
--   held  { ticket, job, revoked } for each attempt that Redis counts as this worker's
--@include attempts
--@include turns
--@include deploys

local worker, lease, record = unpack(request)
local LEASES, PAGE = prefix .. 'leases', 50

local function held_by(id)
  local flat, held = call('HGETALL', prefix .. 'held:' .. id), {}
  for index = 1, #flat, 2 do
    if flat[index] ~= 'serial' then held[#held + 1] = { flat[index], flat[index + 1] } end
  end
  return held
end

-- Returns whether the worker is gone; a big pool takes several calls.
local function dismiss(id, outcome)
  local held, settlements = held_by(id), {}
  for index = 1, min(#held, PAGE) do settlements[index] = { held[index][2], held[index][1], outcome, false } end
  settle(id, settlements)
  if #held > PAGE then return false end
  call('DEL', prefix .. 'held:' .. id)
  call('ZREM', LEASES, id)
  for _, name in ipairs((fetch(workers, id) or NONE).queues or NONE) do
    call('ZREM', prefix .. 'idle:' .. name, id)
    rouse(name)
  end
  put(workers, id, nil)
  return true
end

-- After a silence from every worker, Redis itself may have been away: each gets a lease to come back.
local function reaping_starts()
  local seen = call('HMGET', KEYS[1], 'renewed', 'steady')
  local steady = now - (tonumber(seen[1]) or 0) > lease / 2 and now or tonumber(seen[2])
  call('HSET', KEYS[1], 'renewed', now, 'steady', steady)
  return steady + lease
end

local wait, fleet_changed
if lease == 0 then
  fleet_changed = dismiss(worker, 'Returned')
  wait = fleet_changed and NEVER or 0
else
  if not fetch(policies, record.policy) then
    if not ARGV[3] then return encode(false) end
    call('HSET', prefix .. 'policy_texts', record.policy, ARGV[3])
    put(policies, record.policy, { since = instant })
  end
  fleet_changed = call('ZADD', LEASES, now + lease, worker) == 1
  if fleet_changed then call('HSETNX', prefix .. 'held:' .. worker, 'serial', '0') end
  put(workers, worker, record)

  local oldest = call('ZRANGE', LEASES, '0', '0', 'WITHSCORES')
  local due = max(tonumber(oldest[2]), reaping_starts())
  if due <= now then fleet_changed = dismiss(oldest[1], 'Died') or fleet_changed end
  wait = min(lease / 5, max(due - now, 0))
end

if fleet_changed then elect_policy() end
defer('HSET', KEYS[1], 'live_until', call('ZRANGE', LEASES, '-1', '-1', 'WITHSCORES')[2] or 0)
if next(freed) then visit_all_due(20) end

local held, has_endings = lease > 0 and held_by(worker) or NONE, false
for _, attempt in ipairs(held) do attempt[3] = fetch(jobs, attempt[2]).revoked or false end
for _, name in ipairs(record.queues) do has_endings = has_endings or (fetch(queues, name) or NONE).endings ~= nil end
local versions = call('HMGET', KEYS[1], 'version', 'applied')
save(workers)
save(policies)
commit()
return encode({ held, wait, versions[1] ~= versions[2] and versions[1], has_endings, pauses })
