#!lua flags=allow-oom
-- The resolver's answers that Redis has. Changes nothing.
--
-- request: tenant ids
-- Returns { tenant, tier, age in milliseconds } for each that has one.
local store, tenants, known = require('lib.store'), require('lib.tenants'), {}

for _, id in ipairs(cmsgpack.unpack(ARGV[1])) do
  local tenant = tenants.find(id)
  if tenant.resolved then known[#known + 1] = { id, tenant.resolved, store.now - tenant.resolved_at } end
end
return cmsgpack.pack(known)
