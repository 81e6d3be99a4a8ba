-- The rate algorithms. Each is a pure function of a window's packed state, and returns
--   wait   milliseconds until `cost` fits; 0 if it fits now
--   left   what the window has room for, before this cost
--   ends   when the window is empty again, with this cost if it fits
--   after  the state with this cost charged, if it fits
-- `slack` lengthens the window to cover the time between a claim and the task's start.
local min, max = math.min, math.max
local DAY, MOST_MONTHS = 86400000, 1200
local algorithms = {}

-- State: (total already expired, when the newest entry opened), then (expiry, running total) entries.
-- Merging moves a charge later and never earlier, so the window cannot overshoot.
function algorithms.sliding(now, state, limit, period, cost, slack)
  local ENTRY = 16
  local size, first, expired, opened = #state, ENTRY + 1, 0, 0
  if size > 0 then
    expired, opened = struct.unpack('dd', state)
  end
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
  return 0,
    left,
    expiry,
    struct.pack('dd', expired, opened) .. state:sub(first, size) .. struct.pack('dd', expiry, spent + cost)
end

-- The start of the month after the one that has this time, in UTC.
local function next_month(time)
  -- Counted in years that start in March, so that a leap day comes last.
  local days = math.floor(time / DAY) + 719468
  local of_era = days % 146097
  local year =
    math.floor((of_era - math.floor(of_era / 1460) + math.floor(of_era / 36524) - math.floor(of_era / 146096)) / 365)
  local of_year = of_era - (365 * year + math.floor(year / 4) - math.floor(year / 100))
  local month = math.floor((5 * of_year + 2) / 153)
  local is_leap = (year + 1) % 4 == 0 and ((year + 1) % 100 ~= 0 or year == 399)
  local following = month < 11 and math.floor((153 * (month + 1) + 2) / 5) or is_leap and 366 or 365
  return (days - 719468 - of_year + following) * DAY
end

-- The end of the window that comes `count` after the one that has this time. A period of false is a month.
local function window_end(time, period, count)
  if period then return (math.floor(time / period) + 1 + count) * period end
  for _ = 0, min(count, MOST_MONTHS) do
    time = next_month(time)
  end
  return time
end

-- Returns the window's end, what it has used, and what later windows owe.
function algorithms.read_fixed(now, state, limit, period)
  if #state == 0 then return window_end(now, period, 0), 0, 0 end
  local ends, used = struct.unpack('dd', state)
  local debt = #state > 16 and struct.unpack('d', state, 17) or 0
  if ends > now then return ends, used, debt end
  debt = max(debt - limit * math.floor((now - ends) / (period or 31 * DAY)), 0)
  return window_end(now, period, 0), min(debt, limit), max(debt - limit, 0)
end

-- When all of the debt has been paid.
function algorithms.fixed_ends(now, limit, period, debt)
  return window_end(now, period, math.ceil(debt / limit))
end

-- State: (end of the window, total, debt). Windows are multiples of the period since the epoch.
function algorithms.fixed(now, state, limit, period, cost)
  local ends, used, debt = algorithms.read_fixed(now, state, limit, period)
  if used + cost > limit * (1 + 1e-12) or debt > 0 then
    local opens = window_end(now, period, max(math.ceil((debt + cost) / limit - 1e-12) - 1, 0))
    return opens - now, debt > 0 and 0 or limit - used, algorithms.fixed_ends(now, limit, period, debt)
  end
  return 0, limit - used, ends, struct.pack('dd', ends, used + cost)
end

function algorithms.month(now, state, limit, _, cost)
  return algorithms.fixed(now, state, limit, false, cost)
end

-- The level drains at the current rate, so a changed rate applies at once. Credit from a refund fades as fast.
-- Also returns the milliseconds in which it drains by one.
function algorithms.read_smooth(now, state, limit, period, slack)
  local spacing = (period + slack) / limit
  if #state == 0 then return 0, spacing end
  local level, at = struct.unpack('dd', state)
  local drained = max(now - at, 0) / spacing
  -- Part of the slack pays back a late wake-up, which would otherwise lower the rate.
  return max(level - drained, min(level + drained, -min(slack / 3, 5) / spacing)), spacing
end

-- State: (level, when).
function algorithms.smooth(now, state, limit, period, cost, slack, burst)
  local level, spacing = algorithms.read_smooth(now, state, limit, period, slack)
  local left, excess = burst - max(level, 0), level - max(burst - cost, 0)
  if excess > 1e-9 then return excess * spacing, left, now + level * spacing end
  return 0, left, now + max(level + cost, 0) * spacing + slack, struct.pack('dd', level + cost, now)
end

return algorithms
