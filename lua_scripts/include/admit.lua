-- A gate is anything that can say "not now". `admit` charges all of a task's gates or none.
--
-- A gate has an `id`, a `name` for people, and any of:
--   paused, cap + running, rate + cost   what it enforces
--   starts                               the rate limits task starts, so its windows get slack
--   changes_at                           when an override of it ends
--   reserved                             room it keeps for a task that lost its turn
-- Its stored state has any of: windows, ends, hold, slots, reserved, tail, spacing, and while
-- it has a line, that line's clock and queue (false if the line has lanes of several queues).
--@include windows

local IMPOSSIBLE = 2 * NEVER

local gate_states, changed_gates = {}, {}

local function state_of(id)
  local state = gate_states[id]
  if not state then
    local packed = call('GET', prefix .. 'gate:' .. id)
    state = packed and decode(packed) or {}
    gate_states[id] = state
  end
  return state
end

local function change_gate(id)
  changed_gates[id] = true
  return state_of(id)
end

local function save_gates()
  for id in pairs(changed_gates) do
    local state, key = gate_states[id], prefix .. 'gate:' .. id
    local ends = max(state.ends or 0, state.hold or 0, state.tail or 0, state.reserved and state.reserved.till or 0)
    if state.slots or state.clock then
      call('SET', key, encode(state))
    elseif ends > instant then
      call('SET', key, encode(state), 'PX', ceil(ends - instant) + 1)
    else
      call('DEL', key)
    end
  end
end

-- A group is often a secret, so keys hold only its digest.
local function limit_gate_id(name, group)
  return 'limit:' .. name .. ':' .. (group and redis.sha1hex(group):sub(1, 24) or '')
end

-- Leaves gate.left, gate.ends and gate.after for the caller.
local function rate_wait(gate, state)
  local rate, reserved = gate.rate, gate.reserved
  local measure, windows = algorithms[rate.algorithm], state.windows or NONE
  local longest, after = 0, {}
  gate.left, gate.ends, gate.after = NEVER, 0, after
  for _, window in ipairs(rate.windows) do
    local limit, period, name = window[1], window[2], window[3]
    if gate.cost > limit then return IMPOSSIBLE end
    local slack = gate.starts and min(period * 0.015, 100) or 0
    local wait, left, ends, charged = measure(windows[name] or '', limit, period, gate.cost, slack, rate.burst)
    if charged and reserved then
      local delay = measure(charged, limit, period, min(reserved.cost, limit), slack, rate.burst)
      if delay > max(reserved.at - now, 0) then wait = reserved.till - now end
    end
    longest, after[name] = max(longest, wait), charged
    gate.left, gate.ends = min(gate.left, left), max(gate.ends, ends)
  end
  return longest
end

-- Why the gate is shut and for how many milliseconds, or nothing if it is open.
local function refusal(gate)
  if gate.paused then return 'paused', NEVER end
  local state = state_of(gate.id)
  if gate.cap then
    if gate.running >= gate.cap then return 'concurrency', NEVER end
    -- A slot is kept only for the last stretch of the wait, or a long one would idle it throughout.
    local reserved = gate.reserved
    if reserved and reserved.at - now <= reserved.till - reserved.at and gate.running + 1 >= gate.cap then
      return 'concurrency', reserved.till - now
    end
  end
  local wait = gate.rate and gate.cost > 0 and rate_wait(gate, state) or 0
  if state.hold and state.hold - instant > wait then return 'retry-after', state.hold - instant end
  if wait > 0 then return 'rate-limit', wait end
end

-- The gate that stays shut longest, its reason and its wait; or nothing if all are open.
local function worst_refusal(gates)
  local worst, worst_reason, worst_wait
  for _, gate in ipairs(gates) do
    local reason, wait = refusal(gate)
    if reason == 'paused' then return gate, reason, wait end
    if reason and (not worst or wait > worst_wait) then worst, worst_reason, worst_wait = gate, reason, wait end
  end
  return worst, worst_reason, worst_wait
end

local function admit(gates)
  local shut, reason, wait = worst_refusal(gates)
  if shut then return shut, reason, wait end
  for _, gate in ipairs(gates) do
    if gate.after then
      local state = change_gate(gate.id)
      state.ends = max(state.ends or 0, gate.ends)
      for name, window in pairs(state.windows or NONE) do gate.after[name] = gate.after[name] or window end
      state.windows = gate.after
    end
  end
end
