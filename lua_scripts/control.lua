#!lua flags=allow-oom
-- Changes what an operator has set for one tenant, queue, task or limit.
--
-- request: { scope, name, group, fields, overrides, ttl }
--   fields     values to set; false removes one
--   overrides  tier fields to lay over a tenant's tier, for `ttl` milliseconds if that is given
--@include turns

local scope, name, group, fields, overrides, ttl = unpack(request)
local id = group and limit_gate_id(name, group) or scope .. ':' .. name
local set = fetch(controls, id) or {}

for field, value in pairs(fields) do set[field] = value or nil end
local kept = set.overrides or {}
for field, value in pairs(overrides) do kept[field] = { value = value, till = ttl and now + ttl or NEVER } end
for field, override in pairs(kept) do
  if override.till <= now then kept[field] = nil end
end
set.overrides = next(kept) and kept or nil
put(controls, id, next(set) and set or nil)

arm(id, now, 'XX')
if scope == 'tenant' then
  apply_terms(name)
  resized_tenants[name] = true
elseif scope == 'queue' then
  call(next(set) and 'SADD' or 'SREM', prefix .. 'marked_queues', name)
end
announce_change()
visit_due(100, NONE)
commit()
return encode(true)
