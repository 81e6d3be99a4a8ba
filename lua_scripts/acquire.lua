#!lua flags=allow-oom
-- The standalone limiter: one group of one named limit, on the same budget as tasks.
--
-- request: { name, group, rate, cost, action, first use }; the action is 'acquire', 'check' or 'reset'
-- Returns "<acquired> <remaining> <retry after> <reset in>", as text so that any client can read it.
-- A cost that no window could admit has a negative retry after.
--@include admit

local name, group, rate, cost, action, first_use = unpack(request)
local id, has_waiters = limit_gate_id(name, group), false

if first_use then call('HSET', prefix .. 'limiters', name, encode({ rate = rate })) end
if action == 'reset' then
  local state = change_gate(id)
  state.windows, state.ends, state.hold = nil, nil, nil
  has_waiters = call('ZADD', prefix .. 'timers', 'XX', 'CH', now, id) == 1
end

local set = call('HMGET', prefix .. 'controls', id, 'limit:' .. name)
if set[1] or set[2] then rate = decode(set[1] or set[2]).rate or rate end

local gate = { id = id, rate = rate, cost = cost }
local spends = action == 'acquire'
local shut, _, wait = (spends and admit or worst_refusal)({ gate })
if not gate.left then rate_wait(gate, state_of(id)) end
local left = spends and not shut and gate.left - cost or gate.left
save_gates()
if has_waiters then redis.pcall('PUBLISH', prefix .. 'worker:all', 'work') end
return string.format(
  '%d %.17g %.3f %.3f', shut and 0 or 1, max(left, 0), wait == IMPOSSIBLE and -1 or wait or 0,
  max((state_of(id).ends or 0) - instant, 0)
)
