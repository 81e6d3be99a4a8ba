#!lua flags=allow-oom
-- Whose turn it is among some tenants, for a worker that is not Celery's. Such a worker reports no times, and names
-- new candidates in each call, so a turn simply costs one over the weight.
--
-- request: { { tenant, resolved tier }, ... }
-- Returns the tenant, or false if all are paused.
local records, rules = require('lib.records'), require('lib.rules')
local controls, tenants = require('lib.controls'), require('lib.tenants')

local call, max, key, MEMORY = redis.call, math.max, records.prefix .. 'turns', 3600000
local in_force = rules.of(nil)
-- No tenant has the empty id, so that member holds the common clock.
local clock = tonumber(call('ZSCORE', key, '')) or 0

local weights, best = 0, nil
for _, candidate in ipairs(cmsgpack.unpack(ARGV[1])) do
  local id, tier = unpack(candidate)
  local known = tenants.find(id)
  local weight = rules.terms(in_force, { id = id, set = known.set, resolved = tier or known.resolved }).weight
  call('ZADD', key, 'NX', clock, id)
  local own = tonumber(call('ZSCORE', key, id))
  -- Less than one of its own turns behind the clock is a place in line. More would be credit for being away.
  if in_force.by_time then own = max(own, clock - 1 / weight) end
  weights = weights + weight
  local rank = own + rules.band(in_force, weight) * 1e12
  if not (controls.get(controls.scope_id(id, '', '')) or {}).paused and (not best or rank < best.rank) then
    best = { id = id, clock = own, weight = weight, rank = rank }
  end
end
call('PEXPIRE', key, MEMORY)
if not best then return cmsgpack.pack(false) end

if in_force.by_time then
  -- The common clock creeps even if only newcomers are served, and a tenant far behind it needs no entry.
  call('ZADD', key, max(clock, best.clock) + 0.5 / weights, '', best.clock + 1 / best.weight, best.id)
  call('ZREMRANGEBYSCORE', key, '-inf', clock - 100)
else
  call('ZADD', key, call('ZRANGE', key, '-1', '-1', 'WITHSCORES')[2] + 1, best.id)
end
return cmsgpack.pack(best.id)
