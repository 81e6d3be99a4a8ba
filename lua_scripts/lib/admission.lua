-- A gate is anything that can say "not now". `admit` charges all of a task's gates or none.
--
-- A gate has an `id`, a `name` for people, and any of:
--   paused, cap + running, rate + cost   what it enforces
--   starts                               the rate limits task starts, so its windows get slack
--   changes_at                           when an override of it ends
--   kept                                 room that it keeps for another job
--   part, delay                          how much of the rate may be used, and how late the task may start
local store, states = require('lib.store'), require('lib.gate_states')

local min, max, NEVER, NONE = math.min, math.max, store.NEVER, {}

-- The wait for a cost that no window could admit.
local admission = { IMPOSSIBLE = 2 * NEVER }

function admission.slack(gate, period)
  return gate.starts and min(period * 0.015, 100) + (gate.delay or 0) or 0
end

-- Leaves gate.left, gate.ends and gate.after for the caller.
function admission.rate_wait(gate, count)
  local now, rate, kept, cost = store.now, gate.rate, gate.kept, gate.cost * count
  local algorithms, windows = require('lib.windows'), states.get(gate.id).windows or NONE
  local longest, after, least_left, last_end = 0, {}, NEVER, 0
  for index = 1, #rate.windows do
    local limit, period, name = unpack(rate.windows[index])
    limit = limit * (gate.part or 1)
    if cost > limit then return admission.IMPOSSIBLE end
    local measure, slack = algorithms[name == 'month' and name or rate.algorithm], admission.slack(gate, period)
    local wait, left, ends, charged = measure(now, windows[name] or '', limit, period, cost, slack, rate.burst)
    if charged and kept then
      local delay = measure(now, charged, limit, period, min(kept.cost, limit), slack, rate.burst)
      if delay > max(kept.due - now, 0) then
        local both = cost + kept.cost <= limit
          and measure(now, windows[name] or '', limit, period, cost + kept.cost, slack, rate.burst)
        wait, gate.kept_out = min(both and both > 0 and both or NEVER, kept.till - now), true
      end
    end
    longest, after[name], least_left, last_end = max(longest, wait), charged, min(least_left, left), max(last_end, ends)
  end
  gate.left, gate.ends, gate.after = least_left, last_end, after
  return longest
end

-- Why the gate is shut to `count` tasks and for how many milliseconds, or nothing if it is open.
local function refusal(gate, count)
  if gate.paused then return 'paused', NEVER end
  if gate.cap then
    if gate.running + count > gate.cap then return 'concurrency', NEVER end
    -- A slot is kept only for the last stretch of the wait, or a long one would idle it throughout.
    if gate.kept and gate.kept.due - gate.kept.patience <= store.now and gate.running + count >= gate.cap then
      gate.kept_out = true
      return 'concurrency', gate.kept.till - store.now
    end
  end
  local wait = gate.rate and gate.cost > 0 and admission.rate_wait(gate, count) or 0
  local hold = gate.may_hold and states.get(gate.id).hold
  if hold and hold - store.now > wait then return 'retry-after', hold - store.now end
  if wait > 0 then return 'rate-limit', wait end
end
admission.refusal = refusal

-- The gate that stays shut longest, its reason and its wait; or nothing if all are open.
function admission.worst_refusal(gates, count)
  local worst, worst_reason, worst_wait
  for index = 1, #gates do
    local reason, wait = refusal(gates[index], count)
    if reason == 'paused' then return gates[index], reason, wait end
    if reason and (not worst or wait > worst_wait) then
      worst, worst_reason, worst_wait = gates[index], reason, wait
    end
  end
  return worst, worst_reason, worst_wait
end

function admission.admit(gates, count)
  local shut, reason, wait = admission.worst_refusal(gates, count)
  if shut then return shut, reason, wait end
  for index = 1, #gates do
    local gate = gates[index]
    if gate.after then
      local state = states.open(gate.id)
      for name, window in pairs(state.windows or NONE) do
        gate.after[name] = gate.after[name] or window
      end
      state.windows, state.ends = gate.after, max(state.ends or 0, gate.ends)
    end
  end
end

return admission
