#!lua flags=allow-oom
-- The standalone limiter: one group of one named limit, on the same budget as tasks.
--
-- request: { name, group, rate, cost, action, first use }; the action is 'acquire', 'check', 'adjust' or 'reset'
-- Returns "<acquired> <remaining> <retry after> <reset in>", as text so that any client can read it.
-- A cost that no window could admit has a negative retry after.
local records, store, states = require('lib.records'), require('lib.store'), require('lib.gate_states')
local admission = require('lib.admission')

local name, group, rate, cost, action, first_use = unpack(cmsgpack.unpack(ARGV[1]))
local id = states.limit_id(name, group)

if first_use then redis.call('HSET', records.prefix .. 'limiters', name, cmsgpack.pack({ rate = rate })) end
if action == 'reset' then
  local state = states.open(id)
  state.windows, state.ends, state.hold = nil, nil, nil
  states.revisit(id)
end
if store.controls > 0 then
  local controls = require('lib.controls')
  rate = (controls.get(id) or controls.get('limit:' .. name) or {}).rate or rate
end

local gate = { id = id, rate = rate, cost = cost, may_hold = true }
if action == 'adjust' then
  require('lib.corrections')(gate, cost)
  gate.cost = 1
end
local spends = action == 'acquire'
local shut, _, wait = (spends and admission.admit or admission.worst_refusal)({ gate }, 1)
if wait == admission.IMPOSSIBLE then return '0 0 -1 0' end
if not gate.left then admission.rate_wait(gate, 1) end
local left = spends and not shut and gate.left - cost or gate.left
records.commit()
return string.format(
  '%d %.17g %.3f %.3f',
  shut and 0 or 1,
  math.max(left, 0),
  wait or 0,
  math.max((states.get(id).ends or 0) - store.now, 0)
)
