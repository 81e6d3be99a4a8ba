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
set.overrides = set.overrides or {}
for field, value in pairs(overrides) do set.overrides[field] = { value = value, till = ttl and now + ttl or NEVER } end
put_control(id, set)

arm(id, now, 'XX')
if scope == 'tenant' then
  apply_terms(name)
  resized_tenants[name] = true
elseif scope == 'queue' then
  call(next(set) and 'SADD' or 'SREM', prefix .. 'marked_queues', name)
end
announce_change()
visit_all_due(60)
commit()
return encode(true)
