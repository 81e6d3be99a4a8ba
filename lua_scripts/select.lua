#!lua flags=allow-oom
-- Whose turn it is among some tenants, for a worker that is not Celery's. A turn costs one over the weight.
--
-- request: { { tenant, resolved tier }, ... }
-- Returns the tenant, or false if all are paused.
--@include terms

local key, MEMORY = prefix .. 'turns', 3600000
-- No tenant has the empty id, so that member holds the common clock.
local clock = tonumber(call('ZSCORE', key, '')) or 0

local weights, best, best_clock, best_terms = 0, nil, nil, nil
for _, candidate in ipairs(request) do
  local terms = terms_of(candidate[1], candidate[2])
  call('ZADD', key, 'NX', clock, candidate[1])
  local own = tonumber(call('ZSCORE', key, candidate[1]))
  -- Less than one of its own turns behind the clock is a place in line. More would be credit for being away.
  if by_time then own = max(own, clock - 1 / terms.weight) end
  weights = weights + terms.weight
  if not terms.paused and (not best or own + band(terms) < best_clock + band(best_terms)) then
    best, best_clock, best_terms = candidate[1], own, terms
  end
end
call('PEXPIRE', key, MEMORY)
if not best then return encode(false) end

if by_time then
  -- The common clock creeps even if only newcomers are served, and a tenant far behind it needs no entry.
  call('ZADD', key, max(clock, best_clock) + 0.5 / weights, '', best_clock + 1 / best_terms.weight, best)
  call('ZREMRANGEBYSCORE', key, '-inf', clock - 100)
else
  call('ZADD', key, call('ZRANGE', key, '-1', '-1', 'WITHSCORES')[2] + 1, best)
end
return encode(best)
