#!lua flags=allow-oom
-- Whose turn it is among some tenants, for a worker that is not Celery's. A turn costs one over the weight.
--
-- request: { { tenant, resolved tier }, ... }
-- Returns the tenant, or false if all are paused.
--@include terms

local key, MEMORY = prefix .. 'turns', 3600000
-- No tenant has the empty id, so that member holds the common clock.
local clock = tonumber(call('ZSCORE', key, '')) or 0

local best, best_clock, best_terms
for _, candidate in ipairs(request) do
  local terms = terms_of(candidate[1], candidate[2])
  local own = tonumber(call('ZSCORE', key, candidate[1])) or clock
  if by_time then own = max(own, clock) end
  if not terms.paused and (not best or own + band(terms) < best_clock + band(best_terms)) then
    best, best_clock, best_terms = candidate[1], own, terms
  end
end
if not best then return encode(false) end

if by_time then
  call('ZADD', key, best_clock, '', best_clock + 1 / best_terms.weight, best)
else
  call('ZADD', key, (tonumber(call('ZRANGE', key, '-1', '-1', 'WITHSCORES')[2]) or 0) + 1, best)
end
call('PEXPIRE', key, MEMORY)
return encode(best)
