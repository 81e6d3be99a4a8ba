#!lua flags=allow-oom
-- Totals for some queues and some tenants, at a cost that does not depend on the backlog.
-- What is due is seen to first, so that `runnable` is right when no worker is alive or free.
--
-- request: { queue names, tenant ids }
-- Returns { now, whether timers are still overdue, queues, tenants }, in the order asked.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')

local queue_names, tenant_ids = unpack(cmsgpack.unpack(ARGV[1]))
local UNATTENDED = 1000
local queue_rows, tenant_rows = {}, {}

-- The lane with the oldest waiting job. The index lags, so its first entries are brought up to date.
local function oldest_lane(key)
  local lanes, lane = require('lib.lanes'), nil
  for _ = 1, 8 do
    lane = lanes.find(redis.call('ZRANGE', records.prefix .. key, '0', '0')[1] or '')
    if not lane or lane.listed == (lane.place or lanes.NO_PLACE) then break end
    lanes.list(lanes.open(lane.id))
  end
  return lane and lane.head and lane
end

local function oldest_wait(lane)
  return lane and math.max(store.now - lane.place / 1000, 0) or 0
end

local function controls_of(tenant, queue)
  local controls = require('lib.controls')
  return controls.get(controls.scope_id(tenant, queue, '')) or {}
end

local function tenant_row(id)
  local tenants = require('lib.tenants')
  local tenant, set, overrides = tenants.find(id), controls_of(id, ''), {}
  if tenant.set then require('lib.terms').prune(tenant) end
  for field, override in pairs(tenant.set and tenant.set.overrides or {}) do
    overrides[#overrides + 1] = { field, override.value, override.till < store.NEVER and override.till - store.now }
  end
  local lane = tenant.waiting > 0 and oldest_lane('lanes:tenant:' .. id)
  local terms = rules.terms(rules.of(cmsgpack.unpack(tenant.queues)[1]), tenant)
  return {
    tier = terms.name,
    weight = terms.weight,
    paused = set.paused,
    draining = set.draining,
    overrides = overrides,
    waiting = tenant.waiting,
    held = tenant.held,
    scheduled = tenant.scheduled,
    blocked = tenant.blocked,
    running = tenant.running,
    reason = lane and require('lib.reasons')(require('lib.jobs').find(lane.head), lane).reason
      or tenant.blocked > 0 and 'ordered'
      or nil,
    usage = tenants.usage(tenant),
    oldest_wait = oldest_wait(lane),
  }
end

local is_asked = queue_names[1] or tenant_ids[1]
if is_asked and store.next_timer <= store.now then
  require('lib.agenda').catch_up(60, store.live_until <= store.now or store.next_timer < store.now - UNATTENDED)
end
for index, name in ipairs(queue_names) do
  local set = controls_of('', name)
  queue_rows[index] = {
    oldest_wait = oldest_wait(oldest_lane('lanes:queue:' .. name)),
    paused = set.paused,
    paused_by = set.paused_by,
    draining = set.draining,
  }
end
for index, id in ipairs(tenant_ids) do
  tenant_rows[index] = tenant_row(id)
end
if is_asked then records.commit() end
return cmsgpack.pack({ store.now, store.next_timer <= store.now, queue_rows, tenant_rows })
