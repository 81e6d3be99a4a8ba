-- What workers' code says of each task. A policy's entries never change: new code has a new digest.
local records = require('lib.records')

local policies, entries = {}, {}

-- `name` is 'task:<name>' or 'queue:<name>'.
function policies.entry(digest, name)
  local entry = entries[digest .. name]
  if entry == nil then
    local packed = redis.call('HGET', records.prefix .. 'policy:' .. digest, name)
    entry = packed and cmsgpack.unpack(packed)
    entries[digest .. name] = entry
  end
  return entry or nil
end

-- The task's limits in this queue: those of the newest of the queue's policies that knows the task.
function policies.in_force(queue, task)
  for index = 1, #queue.policies do
    local entry = policies.entry(queue.policies[index], 'task:' .. task)
    if entry then return entry end
  end
end

-- Whether a worker with this policy would file the task's jobs as the policy in force does.
function policies.agrees(digest, queue, task)
  local own, in_force = policies.entry(digest, 'task:' .. task), policies.in_force(queue, task)
  return own and in_force and own.shape == in_force.shape
end

return policies
