-- The rate algorithms. Each is a pure function of a window's packed state, and returns
--   wait   milliseconds until `cost` fits; 0 if it fits now
--   left   what the window has room for, before this cost
--   ends   when the window is empty again, with this cost if it fits
--   after  the state with this cost charged, if it fits
-- `slack` lengthens the window to cover the time between a claim and the task's start.
local min, max = math.min, math.max
local algorithms = {}

-- State: (total already expired, when the newest entry opened), then (expiry, running total) entries.
-- Merging moves a charge later and never earlier, so the window cannot overshoot.
function algorithms.sliding(now, state, limit, period, cost, slack)
  local ENTRY = 16
  local size, first, expired, opened = #state, ENTRY + 1, 0, 0
  if size > 0 then expired, opened = struct.unpack('dd', state) end
  while first < size do
    local expiry, spent = struct.unpack('dd', state, first)
    if expiry > now then break end
    expired, first = spent, first + ENTRY
  end
  local expiry = now + period + slack
  if first > size then return 0, limit, expiry, struct.pack('dddd', 0, now, expiry, cost) end

  local newest, spent = struct.unpack('dd', state, size - ENTRY + 1)
  local left = limit - (spent - expired)
  local excess = cost - left - limit * 1e-12
  if excess > 0 then
    for at = first, size, ENTRY do
      local frees_at, freed = struct.unpack('dd', state, at)
      if freed - expired >= excess then return frees_at - now, left, newest end
    end
    return newest - now, left, newest
  end

  local before_newest = first + ENTRY < size and struct.unpack('d', state, size - ENTRY - 7) or expired
  if now - opened < period / 256 or spent - before_newest + cost <= limit / 128 then
    size = size - ENTRY
  else
    opened = now
  end
  expiry = max(expiry, newest)
  return 0, left, expiry,
    struct.pack('dd', expired, opened) .. state:sub(first, size) .. struct.pack('dd', expiry, spent + cost)
end

-- State: (end of the window, total). Windows are multiples of the period since the epoch.
function algorithms.fixed(now, state, limit, period, cost)
  local ends, used = 0, 0
  if #state > 0 then ends, used = struct.unpack('dd', state) end
  if ends <= now then ends, used = (math.floor(now / period) + 1) * period, 0 end
  if used + cost > limit * (1 + 1e-12) then return ends - now, limit - used, ends end
  return 0, limit - used, ends, struct.pack('dd', ends, used + cost)
end

-- State: (level, when). The level drains at the current rate, so a changed rate applies at once.
function algorithms.smooth(now, state, limit, period, cost, slack, burst)
  local spacing = (period + slack) / limit
  local level = 0
  if #state > 0 then
    local charged, at = struct.unpack('dd', state)
    -- Part of the slack pays back a late wake-up, which would otherwise lower the rate.
    level = max(charged - max(now - at, 0) / spacing, -min(slack / 3, 5) / spacing)
  end
  local left, excess = burst - max(level, 0), level - max(burst - cost, 0)
  if excess > 1e-9 then return excess * spacing, left, now + level * spacing end
  return 0, left, now + max(level + cost, 0) * spacing + slack, struct.pack('dd', level + cost, now)
end

return algorithms
