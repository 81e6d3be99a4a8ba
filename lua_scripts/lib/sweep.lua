-- Dropping what idle tenants and queues leave behind.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')
local tenants, queues = require('lib.tenants'), require('lib.queues')

local call, prefix = redis.call, records.prefix
local MINUTE, DAY = 60000, 86400000
-- The resolver may be down when a tenant comes back, so its tier is kept for this long.
local TIER_MEMORY = 7 * DAY
local sweep = {}

local function has_lanes(name)
  return call('EXISTS', prefix .. 'lanes:queue:' .. name) == 1
end

-- Returns whether the flow is to be kept for its debt.
local function sweep_flow(tenant, name, flow)
  local queue = queues.find(name)
  if queue and has_lanes(name) then
    if flow.era == queue.era and flow.clock > queue.clock and tenant.used_at + DAY > store.now then return true end
  elseif queue and not next(queue.shares) then
    queues.delete(name)
  end
  records.put(tenants.flow_kind, name .. '\0' .. tenant.id, false)
end

-- Returns in how many milliseconds to look at the tenant again, if at all.
local function sweep_tenant(tenant)
  local names, again = {}, nil
  for _, name in ipairs(cmsgpack.unpack(tenant.queues)) do
    local flow = records.get(tenants.flow_kind, name .. '\0' .. tenant.id)
    local is_in_debt = tenants.size(flow) == 0 and sweep_flow(tenant, name, flow)
    if is_in_debt or tenants.size(flow) > 0 then names[#names + 1] = name end
    again = is_in_debt and MINUTE or again
  end
  tenant.queues = cmsgpack.pack(names)
  if tenant.set then require('lib.terms').prune(tenant) end
  for _, override in pairs(tenant.set and tenant.set.overrides or {}) do
    if override.till < store.NEVER then again = math.min(again or store.NEVER, override.till - store.now + 1) end
  end
  if names[1] or tenant.set then return again end
  local has_tier = tenant.resolved and tenant.resolved ~= rules.of(nil).default_tier
  local kept_till =
    math.max(tenant.hold_until, has_tier and math.max(tenant.used_at, tenant.resolved_at) + TIER_MEMORY or 0)
  if kept_till > store.now then return kept_till - store.now + 1 end
  call('ZREM', prefix .. 'busiest', tenant.id)
  records.put(tenants.kind, tenant.id, false)
end

-- Returns whether there may be more.
function sweep.run(most)
  local due = call('ZRANGE', prefix .. 'lingering', '-inf', store.now, 'BYSCORE', 'LIMIT', '0', most)
  for _, id in ipairs(due) do
    call('ZREM', prefix .. 'lingering', id)
    local again = sweep_tenant(tenants.open(id))
    if again then tenants.linger(id, again) end
  end
  local has_more = require('lib.finished').trim(4 * most)
  has_more = require('lib.failures').trim(most) or has_more
  return require('lib.lapses').sweep(2 * most) == 2 * most or #due == most or has_more
end

return sweep
