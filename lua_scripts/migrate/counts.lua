-- Caps and `max_backlog` count the jobs of both formats. Format 1 sees format 2's as one more flow of each tenant.
local store, tenants, queues = require('lib.store'), require('lib.tenants'), require('lib.queues')
local old = require('migrate.old')

local counts, NONE = {}, {}

local function total(parts, state)
  local sum = 0
  for name, part in pairs(parts or NONE) do
    if name ~= old.ELSEWHERE then sum = sum + part[state] end
  end
  return sum
end

-- How many of a tenant's jobs are in format 1, in this state.
function counts.of_tenant(id, state)
  return total((old.tenants.find(id) or NONE).flows, state)
end

function counts.backlog(id)
  return counts.of_tenant(id, 'waiting') + counts.of_tenant(id, 'scheduled')
end

function counts.of_queue(name, state)
  return total((old.queues.find(name) or NONE).tiers, state)
end

-- Waiting jobs are given as scheduled, since format 1 would look for their lanes.
local function stand_in(backlog, running)
  if backlog + running == 0 then return end
  return { waiting = 0, runnable = 0, scheduled = backlog, running = running, ready = 0, clock = 0, tier = '' }
end

local function share_tenant(tenant)
  local record = old.tenants.find(tenant.id) or { flows = {} }
  local before, flow = record.flows[old.ELSEWHERE], stand_in(tenants.size(tenant) - tenant.running, tenant.running)
  if before and flow then flow.tier = before.tier end
  if before and before.running > tenant.running then old.revisit('tenant:' .. tenant.id) end
  record.flows[old.ELSEWHERE] = flow
  if before or flow then old.tenants.put(tenant.id, next(record.flows) and record or false) end
end

local function share_queue(queue)
  local record = old.queues.find(queue.name)
    or { tiers = {}, clock = 0, weight = 0, rivals = 0, estimate = 10, quiet = 0 }
  record.tiers[old.ELSEWHERE] = stand_in(0, queue.running)
  old.queues.put(queue.name, (next(record.tiers) or record.endings) and record or false)
  old.revisit('queue:' .. queue.name)
end

function counts.share()
  if store.upgrading.closing then return end
  for id in pairs(tenants.kind.changed) do
    if id ~= '' and tenants.kind.rows[id] then share_tenant(tenants.kind.rows[id]) end
  end
  local names = {}
  for id in pairs(tenants.flow_kind.changed) do names[id:sub(1, id:find('\0', 1, true) - 1)] = true end
  for name in pairs(names) do
    local queue = queues.find(name)
    if queue and queue.limits and queue.limits.concurrency then share_queue(queue) end
  end
end

return counts
