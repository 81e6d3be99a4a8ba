#!lua flags=allow-oom
-- Totals for some queues and some tenants, at a cost that does not depend on the backlog.
-- Open gates wake their lanes first, so that `runnable` is right when no worker is alive or free.
--
-- request: { queue names, tenant ids }
-- Returns { now, queues, tenants }, in the order asked.
--@include turns
--@include clocks

local queue_names, tenant_ids = unpack(request)

local function oldest_wait(scope, name)
  return max(now - first_score(prefix .. 'ages:' .. scope .. ':' .. name) / 100, 0)
end

local unattended = (tonumber(meta[4]) or 0) <= now or first_score(TIMERS) < now - 1000
if queue_names[1] and unattended then visit_all_due(100) end

local queue_rows, tenant_rows = {}, {}
for index, name in ipairs(queue_names) do
  local scheduled, set = prefix .. 'scheduled:' .. name, control('queue', name)
  queue_rows[index] = {
    tiers = (fetch(queues, name) or NONE).tiers,
    due = call('ZCOUNT', scheduled, '-inf', now),
    oldest_wait = max(oldest_wait('queue', name), now - first_score(scheduled)),
    paused = set.paused, paused_by = set.paused_by, draining = set.draining,
  }
end
for index, id in ipairs(tenant_ids) do
  local tenant, terms, overrides = fetch(tenants, id) or NONE, terms_of(id), {}
  local set = control('tenant', id)
  if set.overrides then
    put_control('tenant:' .. id, set)
    resized_tenants[id] = true
  end
  for field, override in pairs(set.overrides or NONE) do
    overrides[#overrides + 1] = { field, override.value, override.till < NEVER and override.till - now }
  end
  local held_by
  if total(tenant.flows, 'waiting') > 0 then
    local lane = fetch(lanes, call('ZRANGE', prefix .. 'ages:tenant:' .. id, '0', '0')[1])
    held_by = select(2, worst_refusal(gates_for_turn(lane)))
  end
  tenant_rows[index] = {
    tier = terms.name, weight = terms.weight, paused = terms.paused, draining = terms.draining,
    flows = tenant.flows, overrides = overrides, reason = held_by, usage = recent_usage(tenant),
    oldest_wait = oldest_wait('tenant', id),
  }
end
local reply = encode({ now, queue_rows, tenant_rows })
commit()
return reply
