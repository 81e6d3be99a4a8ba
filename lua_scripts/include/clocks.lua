-- Weighted fair queueing: a flow's clock advances by the worker time it uses, over its weight.
--@include lines

local LEAST_RUNTIME = 0.05
local USAGE_MEMORY = 60000

-- The worker time that a tenant has used lately, with that of the tasks it is still running.
local function recent_usage(tenant)
  local kept = math.exp(((tenant.used_at or instant) - instant) / USAGE_MEMORY)
  return (tenant.used or 0) * kept + total(tenant.flows, 'running') * USAGE_MEMORY * (1 - kept)
end

local function count_running(lane, change)
  local _, _, tenant = flow_of(lane)
  if tenant.used_at ~= instant then tenant.used, tenant.used_at = recent_usage(tenant), instant end
  count(lane, 'running', change)
end

-- Charges the estimate at the start, and returns it.
local function charge_turn(lane)
  local flow, queue = flow_of(lane)
  local estimate = flow.estimate or queue.estimate
  if by_time then
    -- The queue's clock creeps even if only newcomers are served, or they could starve the rest.
    queue.clock = max(queue.clock, flow.clock) + estimate / (2 * queue.weight + 2 * terms_of(lane.tenant).weight)
    flow.clock = flow.clock + estimate / terms_of(lane.tenant).weight
  else
    queue.clock = queue.clock + 1
    flow.clock = queue.clock
  end
  moved_flows[flow] = lane
  return estimate
end

-- Replaces the estimate by the time really used, less the part that nobody else wanted.
local function correct_turn(lane, estimate, runtime)
  local flow, queue = flow_of(lane)
  runtime = max(runtime, LEAST_RUNTIME)
  flow.estimate = flow.estimate and flow.estimate * 0.8 + runtime * 0.2 or runtime
  queue.estimate = queue.estimate * 0.9 + runtime * 0.1
  if not (by_time and estimate) then return end

  local weight = terms_of(lane.tenant).weight
  local has_rivals = queue.rivals > (flow.ready > 0 and 1 or 0)
  local unwanted = has_rivals and max(runtime - (instant - queue.quiet), 0) or runtime
  local clock = flow.clock + (runtime - estimate) / weight
  flow.clock = min(clock, max(clock - unwanted / weight, queue.clock + 1e-3))
  -- A refund must not put this flow ahead of the next newcomer.
  if flow.ready > 0 then queue.clock = min(queue.clock, flow.clock - 1e-3) end
  moved_flows[flow] = lane
end
