-- Who has how much. A flow is one tenant's work in one queue, and its account in that queue's line.
-- Lanes, flows, tenants and each tier of a queue carry the same counts, so that totals need no scan.
--
-- tenant.resolved  the resolver's last answer, which it gave at `resolved_at`; a worker last asked at `asked_at`
-- tenant.set       an operator's `tier` and `overrides`
-- tenant.listed    its size when `busiest` was last told
-- tenant.queues    the names of its flows, still packed
-- flow.lanes       how many of its lanes are ready; if there is one, it is `only`
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')

local pack, unpack_all, prefix = cmsgpack.pack, cmsgpack.unpack, records.prefix
local NO_QUEUES, USAGE_MEMORY, LINGER = '\144', 60000, 60000
local tenants = {}

-- `lib.append` knows the first values of a tenant, a flow and a lane.
local function decode_tenant(packed, id)
  local waiting, listed, scheduled, blocked, running, held, used, used_at, hold_until, resolved_at, asked_at, queues,
    resolved, set =
    unpack_all(packed)
  if store.upgrading then set = require('migrate.controls').read_tenant(id, set) end
  return {
    id = id,
    waiting = waiting,
    listed = listed,
    scheduled = scheduled,
    blocked = blocked,
    running = running,
    held = held,
    used = used,
    used_at = used_at,
    hold_until = hold_until,
    resolved_at = resolved_at,
    asked_at = asked_at,
    queues = queues,
    resolved = resolved,
    set = set,
  }
end

local function encode_tenant(tenant)
  return pack(
    tenant.waiting,
    tenant.listed,
    tenant.scheduled,
    tenant.blocked,
    tenant.running,
    tenant.held,
    tenant.used,
    tenant.used_at,
    tenant.hold_until,
    tenant.resolved_at,
    tenant.asked_at,
    tenant.queues,
    tenant.resolved,
    tenant.set
  )
end

local function decode_flow(packed, id)
  local waiting, tier, token, max_backlog, held, scheduled, blocked, running, lanes, clock, mark, turn, weight, band,
    era, only, estimate, asked_at, ahead =
    unpack_all(packed)
  return {
    member = id:sub(id:find('\0', 1, true) + 1),
    waiting = waiting,
    tier = tier,
    token = token,
    max_backlog = max_backlog,
    held = held,
    scheduled = scheduled,
    blocked = blocked,
    running = running,
    lanes = lanes,
    clock = clock,
    mark = mark,
    turn = turn,
    weight = weight,
    band = band,
    era = era,
    only = only,
    estimate = estimate,
    asked_at = asked_at,
    ahead = ahead,
    in_line = lanes > 0,
  }
end

local function encode_flow(flow)
  return pack(
    flow.waiting,
    flow.tier,
    flow.token,
    flow.max_backlog,
    flow.held,
    flow.scheduled,
    flow.blocked,
    flow.running,
    flow.lanes,
    flow.clock,
    flow.mark,
    flow.turn,
    flow.weight,
    flow.band,
    flow.era,
    flow.only,
    flow.estimate,
    flow.asked_at,
    flow.ahead
  )
end

local tenant_kind = records.new_kind(records.work, 't', decode_tenant, encode_tenant)
local flow_kind = records.new_kind(records.work, 'f', decode_flow, encode_flow)
tenants.kind, tenants.flow_kind = tenant_kind, flow_kind

-- A tenant that Redis does not know gets a record, which is stored only if it is opened.
function tenants.find(id)
  local tenant = records.get(tenant_kind, id)
  if not tenant then
    tenant = decode_tenant(pack(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, NO_QUEUES), id)
    tenant_kind.rows[id] = tenant
  end
  return tenant
end

function tenants.open(id)
  tenant_kind.changed[id] = true
  return tenant_kind.rows[id] or tenants.find(id)
end

function tenants.open_flow(queue_name, id)
  local flow_id = queue_name .. '\0' .. id
  local flow = records.get(flow_kind, flow_id)
  if not flow then
    local tenant, in_force = tenants.open(id), rules.of(queue_name)
    local terms, names = rules.terms(in_force, tenant), unpack_all(tenant.queues)
    local band, era = rules.band(in_force, terms.weight), require('lib.queues').open(queue_name).era
    names[#names + 1] = queue_name
    tenant.queues = pack(names)
    flow = decode_flow(pack(0, terms.name, nil, nil, 0, 0, 0, 0, 0, 0, 0, 0, terms.weight, band, era), flow_id)
  end
  records.put(flow_kind, flow_id, flow)
  return flow
end

-- For `lib.fair`.
function tenants.load_flow(queue, id)
  return tenants.open_flow(queue.name, id)
end

-- The lane's flow and tenant, marked as changed.
function tenants.of(lane)
  if not lane.flow then
    lane.flow, lane.owner = tenants.open_flow(lane.queue, lane.tenant), tenants.open(lane.tenant)
  end
  return lane.flow, lane.owner
end

-- The worker time that a tenant has used lately, with that of the tasks that it is still running.
function tenants.usage(tenant)
  local kept = math.exp((tenant.used_at - store.now) / USAGE_MEMORY)
  return tenant.used * kept + tenant.running * USAGE_MEMORY * (1 - kept)
end

-- For each key of counters, the changes by field.
local totals = { counts = {}, counters = {} }

function tenants.count_tier(queue_name, tier, state, change)
  local field, counts = state .. '\0' .. tier .. '\0' .. queue_name, totals.counts
  counts[field] = (counts[field] or 0) + change
end

-- `state` is 'waiting', 'held' (a part of those), 'scheduled', 'blocked' or 'running'.
-- `lib.fair` keeps a flow's `running`.
function tenants.count(lane, state, change)
  local flow, tenant = tenants.of(lane)
  if state ~= 'running' then
    flow[state] = flow[state] + change
  elseif tenant.used_at ~= store.now then
    tenant.used, tenant.used_at = tenants.usage(tenant), store.now
  end
  lane[state], tenant[state] = lane[state] + change, tenant[state] + change
  tenants.count_tier(lane.queue, flow.tier, state, change)
end

-- `kind` is 'outcome' or 'limit'.
function tenants.count_event(lane, kind, label, times)
  local field, counters = kind .. '\0' .. label .. '\0' .. tenants.of(lane).tier .. '\0' .. lane.queue, totals.counters
  counters[field] = (counters[field] or 0) + (times or 1)
end

function tenants.size(counts)
  return counts.waiting + counts.scheduled + counts.blocked + counts.running
end

-- Its empty flows, and then its record, are dropped after a while. Until then they keep its debts and its tier.
function tenants.linger(id, milliseconds)
  redis.call('ZADD', prefix .. 'lingering', 'LT', string.format('%d', store.now + (milliseconds or LINGER)), id)
end

records.before_commit(function()
  for id in pairs(tenant_kind.changed) do
    local tenant = tenant_kind.rows[id]
    -- The index is for people, so it is told only of a change by an eighth.
    local size = tenant and id ~= '' and tenants.size(tenant) + (tenant.set and 0.5 or 0)
    if size and math.abs(size - tenant.listed) * 8 > tenant.listed then
      tenant.listed = size
      if size > 0 then
        redis.call('ZADD', prefix .. 'busiest', -size, id)
      else
        redis.call('ZREM', prefix .. 'busiest', id)
      end
    end
  end
  for name, changes in pairs(totals) do
    for field, change in pairs(changes) do
      if change ~= 0 and redis.call('HINCRBY', prefix .. name, field, string.format('%d', change)) == 0 then
        redis.call('HDEL', prefix .. name, field)
      end
    end
  end
end)

return tenants
