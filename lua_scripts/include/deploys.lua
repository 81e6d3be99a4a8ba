-- The policy in force. Of the policies that have a live worker, the one that appeared last wins,
-- task by task and limit by limit. With no live worker the last one stays.
--@include records

local workers, policies = hash('workers'), hash('policies')

-- A policy keeps its age through a restart of its last worker.
local POLICY_MEMORY = DAY

local function live_policies()
  local live, seen = {}, {}
  for _, id in ipairs(call('ZRANGE', prefix .. 'leases', '0', '-1')) do
    local digest = fetch(workers, id).policy
    if not seen[digest] then
      seen[digest] = true
      live[#live + 1] = digest
    end
  end
  table.sort(live, function(a, b) return fetch(policies, a).since < fetch(policies, b).since end)
  for _, digest in ipairs(call('HKEYS', policies.key)) do
    local known = fetch(policies, digest)
    if seen[digest] or not known.left then
      known.left = not seen[digest] and now or nil
      put(policies, digest, known)
    elseif known.left < now - POLICY_MEMORY then
      put(policies, digest, nil)
      defer('HDEL', prefix .. 'policy_texts', digest)
    end
  end
  return live
end

local function elect_policy()
  local live = live_policies()
  local version = table.concat(live, ' ')
  if #live == 0 or version == call('HGET', KEYS[1], 'version') then return end
  local entries, newest = {}, nil
  for _, digest in ipairs(live) do
    newest = decode(call('HGET', prefix .. 'policy_texts', digest))
    for name, entry in pairs(newest.entries) do
      if name:sub(1, 5) == 'task:' then
        entry.known = (entries[name] or NONE).known or {}
        entry.known[digest] = entry.shape or ''
      end
      entries[name] = entry
    end
  end
  call('DEL', policy.key)
  for name, entry in pairs(entries) do call('HSET', policy.key, name, encode(entry)) end
  call('HSET', KEYS[1], 'version', version, 'rules', encode(newest.rules))
end
