-- Who has how much. A flow is one tenant's work in one queue.
-- Lanes, flows and each tier of a queue carry the same counts, so that totals need no scan.
--@include terms

local function new_counts()
  return { waiting = 0, runnable = 0, scheduled = 0, running = 0 }
end

local function is_empty(counts)
  return counts.waiting + counts.scheduled + counts.running == 0
end

local function total(parts, field)
  local sum = 0
  for _, counts in pairs(parts or NONE) do sum = sum + counts[field] end
  return sum
end

local function change_queue(name)
  local queue = fetch(queues, name) or { tiers = {}, clock = 0, weight = 0, rivals = 0, estimate = 10, quiet = 0 }
  put(queues, name, queue)
  return queue
end

local function tier_counts(queue, tier)
  local counts = queue.tiers[tier] or new_counts()
  queue.tiers[tier] = counts
  return counts
end

local opened_flows = {}

-- The lane's flow, queue and tenant, all marked as changed.
local function flow_of(lane)
  local opened = opened_flows[lane]
  if not opened then
    local tenant, queue = fetch(tenants, lane.tenant) or { flows = {} }, change_queue(lane.queue)
    local flow = tenant.flows[lane.queue]
    if not flow then
      flow = new_counts()
      flow.tier, flow.clock, flow.ready = terms_of(lane.tenant).name, 0, 0
      tenant.flows[lane.queue] = flow
    end
    put(tenants, lane.tenant, tenant)
    put(lanes, lane.id, lane)
    opened = { flow, queue, tenant }
    opened_flows[lane] = opened
  end
  return opened[1], opened[2], opened[3]
end

local function count(lane, field, change)
  local flow, queue = flow_of(lane)
  local tier = queue.tiers[flow.tier] or tier_counts(queue, flow.tier)
  lane[field], flow[field], tier[field] = lane[field] + change, flow[field] + change, tier[field] + change
end

local events = {}

local function count_event(kind, lane, label)
  local field = kind .. '\0' .. label .. '\0' .. flow_of(lane).tier .. '\0' .. lane.queue
  events[field] = (events[field] or 0) + 1
end

local resized_tenants, aged_lanes = {}, {}

local function save_counts()
  for id in pairs(lanes.changed) do
    local lane = lanes.rows[id]
    local gone = is_empty(lane)
    if gone then lanes.rows[id] = false end
    if gone or aged_lanes[id] then
      for _, key in ipairs({ prefix .. 'ages:queue:' .. lane.queue, prefix .. 'ages:tenant:' .. lane.tenant }) do
        if gone then defer('ZREM', key, id) else defer('ZADD', key, lane.place or NEVER, id) end
      end
    end
  end
  for id in pairs(tenants.changed) do
    local flows = tenants.rows[id].flows
    for name, flow in pairs(flows) do
      if is_empty(flow) then flows[name] = nil end
    end
    if not next(flows) then tenants.rows[id] = false end
  end
  for id in pairs(resized_tenants) do
    local flows = (fetch(tenants, id) or NONE).flows
    if id ~= '' and (flows or control('tenant', id) ~= NONE) then
      local size = total(flows, 'waiting') + total(flows, 'scheduled') + total(flows, 'running')
      defer('ZADD', prefix .. 'busiest', -size, id)
    else
      defer('ZREM', prefix .. 'busiest', id)
    end
  end
  for name in pairs(queues.changed) do
    local queue = queues.rows[name]
    for tier, counts in pairs(queue.tiers) do
      if is_empty(counts) then queue.tiers[tier] = nil end
    end
    if not next(queue.tiers) and not queue.endings then queues.rows[name] = false end
  end
  for field, times in pairs(events) do call('HINCRBY', prefix .. 'counters', field, times) end
  save(lanes)
  save(tenants)
  save(queues)
end
