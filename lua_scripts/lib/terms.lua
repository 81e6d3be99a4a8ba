-- Changing the terms that a tenant is served on, for the work that it already has too.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')
local tenants, queues, fair = require('lib.tenants'), require('lib.queues'), require('lib.fair')
local states, notices = require('lib.gate_states'), require('lib.notices')

local terms = {}

local function move_flow(queue, flow, tier)
  for _, state in ipairs({ 'waiting', 'held', 'scheduled', 'blocked', 'running' }) do
    tenants.count_tier(queue.name, flow.tier, state, -flow[state])
    tenants.count_tier(queue.name, tier, state, flow[state])
  end
  if flow.in_line then
    queues.count_ready(queue, tier, 1)
    queues.count_ready(queue, flow.tier, -1)
  end
  flow.tier = tier
end

function terms.apply(id)
  local tenant = tenants.open(id)
  for _, name in ipairs(cmsgpack.unpack(tenant.queues)) do
    local queue, flow, in_force = queues.open(name), tenants.open_flow(name, id), rules.of(name)
    local current = rules.terms(in_force, tenant)
    flow.token = nil
    if flow.tier ~= current.name then move_flow(queue, flow, current.name) end
    fair.reweigh(queue, flow, current.weight, rules.band(in_force, current.weight))
    if flow.waiting > 0 then notices.wake(name) end
  end
  if tenant.held == 0 then return end
  -- A tenant's lanes mostly wait at the same few shared gates, so its oldest ones lead to those.
  for _, lane_id in ipairs(redis.call('ZRANGE', records.prefix .. 'lanes:tenant:' .. id, '0', '7')) do
    local lane = require('lib.lanes').find(lane_id)
    if lane and lane.gate then require('lib.lines').rejoin(lane) end
  end
  states.revisit('tenant:' .. id)
end

-- Takes the resolver's answer, given `age` milliseconds ago, unless a newer one is known.
function terms.resolve(id, tier, age)
  local tenant, at = tenants.open(id), math.floor(store.now - age)
  if at < tenant.resolved_at then return end
  local has_changed = tier ~= tenant.resolved
  tenant.resolved, tenant.resolved_at = tier, at
  if has_changed then terms.apply(id) end
  return has_changed
end

-- Drops the overrides that have ended, and `set` itself once it is empty.
function terms.prune(tenant)
  local set = tenant.set
  for field, override in pairs(set.overrides or {}) do
    if override.till <= store.now then set.overrides[field] = nil end
  end
  if set.overrides and not next(set.overrides) then set.overrides = nil end
  tenants.open(tenant.id).set = next(set) and set or nil
end

-- Tells workers that the broker messages which they hold back may be free to start.
function terms.announce_change()
  records.write(records.meta, 'changed_at', store.now)
  notices.send('all', 'changed')
end

return terms
