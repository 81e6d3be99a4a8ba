-- The gates that a job faces, by the policy in force for its queue.
local store, rules = require('lib.store'), require('lib.rules')
local tenants, queues, policies = require('lib.tenants'), require('lib.queues'), require('lib.policies')
local states = require('lib.gate_states')

local gates, NONE = {}, {}

local function controls_if_any()
  return store.controls > 0 and require('lib.controls')
end

-- What a RetryAfter without a limit holds back.
function gates.hold_id(lane)
  return 'hold:' .. redis.sha1hex(cmsgpack.pack(lane.tenant, lane.task, lane.groups or false)):sub(1, 24)
end

local function limit_gate(use, lane, job)
  local group = use.group and lane.groups[use.group]
  local id, controls = states.limit_id(use.name, group), controls_if_any()
  local limit = controls and (controls.get(id) or controls.get('limit:' .. use.name)) or use
  return {
    id = id,
    name = use.name,
    group = group,
    starts = true,
    may_hold = true,
    has_slots = limit.cap,
    rate = limit.rate,
    cost = use.priced and job.extra.costs[use.priced] or use.cost,
    cap = limit.cap,
    running = states.get(id).slots or 0,
  }
end

-- Marks the gates that cannot admit everyone, and the room that they keep. Returns whether any has a line.
local function note_rivals(list, lane)
  local has_line = false
  for index = 1, #list do
    local gate = list[index]
    gate.is_scarce = gate.cap or (gate.rate and gate.cost > 0)
    local state = gate.is_scarce and states.get(gate.id) or NONE
    local kept = state.kept and require('lib.starvation').kept_at(gate.id)
    if kept and kept.lane == lane.id then
      gate.is_kept_for_us = true
    else
      gate.kept = kept
    end
    has_line = has_line or state.line ~= nil
  end
  return has_line
end

-- Also returns the tenant's terms, whether any gate has a line, and the task's policy.
function gates.of(lane, job)
  local tenant, queue, list = tenants.find(lane.tenant), queues.find(lane.queue), {}
  local terms, controls = rules.terms(rules.of(lane.queue), tenant), controls_if_any()
  local paused = controls and controls.covering('paused', lane.tenant, lane.queue, lane.task)
  if paused then list[1] = { id = paused, paused = true } end
  if terms.rate_limit or terms.concurrency then
    list[#list + 1] = {
      id = 'tenant:' .. lane.tenant,
      name = 'tier:' .. terms.name,
      starts = true,
      changes_at = terms.changes_at,
      rate = terms.rate_limit,
      cost = 1,
      cap = terms.concurrency,
      running = tenant.running,
    }
  end

  local limits = queue.limits
  if limits and (limits.rate_limit or limits.concurrency) then
    local id = 'queue:' .. lane.queue
    list[#list + 1] = {
      id = id,
      name = id,
      starts = true,
      rate = limits.rate_limit,
      cost = 1,
      cap = limits.concurrency,
      running = queue.running,
    }
  end

  local task = policies.in_force(queue, lane.task) or NONE
  local rate, set = task.rate, controls and controls.get('task:' .. lane.task)
  -- control.rate_limit holds until a deploy changes the rate that the task declares.
  if set and set.instead_of == task.declared then rate = set.rate end
  if rate then
    local id = 'task:' .. lane.task
    list[#list + 1] = { id = id, name = id, starts = true, rate = rate, cost = 1 }
  end

  if task.limits and lane.shape == task.shape then
    for index = 1, #task.limits do
      list[#list + 1] = limit_gate(task.limits[index], lane, job)
    end
  end
  if tenant.hold_until > store.now then list[#list + 1] = { id = gates.hold_id(lane), may_hold = true } end
  if store.upgrading then require('migrate.gates').extend(list, lane, job) end
  return list, terms, note_rivals(list, lane), task
end

return gates
