-- From a sender's description of a job to its lane.
--@include jobs

-- spec: { task, tenant, resolved tier, queue, routable, priority, shape, groups }
local function queue_for(spec)
  return spec[5] and terms_of(spec[2], spec[3]).queue or spec[4]
end

local function lane_for(spec, broker)
  local task, tenant_id, resolved, priority, shape, groups = spec[1], spec[2], spec[3], spec[6], spec[7], spec[8]
  terms_of(tenant_id, resolved)
  local queue = queue_for(spec)
  local id = redis.sha1hex(encode(queue, tenant_id, task, priority, shape, groups, broker or false)):sub(1, 24)
  local lane = fetch(lanes, id)
  if not lane then
    lane = new_counts()
    lane.id, lane.queue, lane.tenant, lane.task, lane.priority = id, queue, tenant_id, task, priority
    lane.shape, lane.groups, lane.broker = shape or nil, groups or nil, broker or nil
    -- What a RetryAfter without a limit holds back.
    lane.kin = 'hold:' .. redis.sha1hex(encode(tenant_id, task, groups)):sub(1, 24)
  end
  local _, _, tenant = flow_of(lane)
  tenant.tier = resolved or tenant.tier
  for _, flow in pairs(tenant.flows) do
    if flow.tier ~= terms_of(tenant_id).name then apply_terms(tenant_id) end
  end
  resized_tenants[tenant_id] = true
  return lane
end
