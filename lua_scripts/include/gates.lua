-- The gates that a job faces, read from the policy in force.
--@include jobs

local function task_policy(name)
  return fetch(policy, 'task:' .. name) or NONE
end

local function queue_policy(name)
  return fetch(policy, 'queue:' .. name) or NONE
end

local function limit_gate(use, lane, job)
  local group = use.group and lane.groups[use.group]
  local id = limit_gate_id(use.name, group)
  local limit = fetch(controls, id) or fetch(controls, 'limit:' .. use.name) or fetch(policy, 'limit:' .. use.name)
  return {
    id = id, name = use.name, group = group, starts = true,
    rate = limit.rate, cost = use.priced and job.costs[use.priced] or use.cost,
    cap = limit.cap, running = state_of(id).slots or 0, has_slots = limit.cap,
  }
end

local function gates_of(lane, job)
  local gates = {}
  if lane.tenant ~= '' then
    local terms = terms_of(lane.tenant)
    gates[1] = {
      id = 'tenant:' .. lane.tenant, name = 'tier:' .. terms.name, starts = true, changes_at = terms.changes_at,
      paused = terms.paused, rate = terms.rate_limit, cost = 1,
      cap = terms.concurrency, running = terms.concurrency and total(fetch(tenants, lane.tenant).flows, 'running'),
    }
  end

  local queue, paused = queue_policy(lane.queue), control('queue', lane.queue).paused
  if paused or queue.rate_limit or queue.concurrency then
    local id = 'queue:' .. lane.queue
    gates[#gates + 1] = {
      id = id, name = id, starts = true, paused = paused, rate = queue.rate_limit, cost = 1,
      cap = queue.concurrency, running = total(fetch(queues, lane.queue).tiers, 'running'),
    }
  end

  local task, set = task_policy(lane.task), control('task', lane.task)
  local rate = task.rate
  -- control.rate_limit holds until a deploy changes the rate that the task declares.
  if set.instead_of and set.instead_of == task.declared then rate = set.rate end
  if rate or set.paused then
    local id = 'task:' .. lane.task
    gates[#gates + 1] = { id = id, name = id, starts = true, paused = set.paused, rate = rate, cost = 1 }
  end

  if lane.shape == task.shape then
    for _, use in ipairs(task.limits or NONE) do gates[#gates + 1] = limit_gate(use, lane, job) end
  end
  gates[#gates + 1] = { id = lane.kin }
  return gates
end
