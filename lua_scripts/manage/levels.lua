#!lua flags=allow-oom
-- How full some limits are. Changes nothing.
--
-- request: { tenant id or false, { limit's name = its declared rate or cap } }
-- Returns a row for each of those limits, for each of the tenant's own, and for each that its oldest lanes face.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')
local states, admission, algorithms = require('lib.gate_states'), require('lib.admission'), require('lib.windows')

local id, declared = unpack(cmsgpack.unpack(ARGV[1]))
local MOST_LANES = 20
local rows, seen = {}, {}

local function add(gate, is_own)
  if seen[gate.id] then return end
  seen[gate.id] = true
  local row = { name = gate.name, group = gate.group, own = is_own, cap = gate.cap or nil, used = gate.running }
  if gate.rate then
    local windows = states.get(gate.id).windows or {}
    row.rate, row.left = gate.rate, {}
    for index, window in ipairs(gate.rate.windows) do
      local limit, period, name = unpack(window)
      local measure, slack = algorithms[name == 'month' and name or gate.rate.algorithm], admission.slack(gate, period)
      row.left[index] = select(2, measure(store.now, windows[name] or '', limit, period, 0, slack, gate.rate.burst))
    end
  end
  if row.rate or row.cap then rows[#rows + 1] = row end
end

for name, allowance in pairs(declared) do
  local gate_id, limit = states.limit_id(name), require('lib.controls').get('limit:' .. name) or allowance
  add({ id = gate_id, name = name, rate = limit.rate, cap = limit.cap, running = states.get(gate_id).slots or 0 })
end

if id then
  local tenant = require('lib.tenants').find(id)
  local terms = rules.terms(rules.of(cmsgpack.unpack(tenant.queues)[1]), tenant)
  local backlog = tenant.waiting + tenant.scheduled + tenant.blocked
  add({ id = 'concurrency', name = 'concurrency', cap = terms.concurrency, running = tenant.running }, true)
  add({ id = 'tenant:' .. id, name = 'rate_limit', rate = terms.rate_limit, starts = true }, true)
  add({ id = 'send:' .. id, name = 'enqueue_limit', rate = terms.enqueue_limit }, true)
  add({ id = 'max_backlog', name = 'max_backlog', cap = terms.max_backlog, running = backlog }, true)

  -- A lane's gates are the same whatever its jobs cost.
  local any_job = { extra = { costs = setmetatable({}, { __index = function() return 1 end }) } }
  for _, lane in ipairs(redis.call('ZRANGE', records.prefix .. 'lanes:tenant:' .. id, 0, MOST_LANES - 1)) do
    for _, gate in ipairs((require('lib.gates').of(require('lib.lanes').find(lane), any_job))) do add(gate) end
  end
end
return cmsgpack.pack(rows)
