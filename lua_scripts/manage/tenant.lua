#!lua flags=allow-oom
-- Changes the tier or the overrides that an operator has set for one tenant.
--
-- request: { tenant, fields, overrides, ttl }
--   fields     `tier` or `overrides` to set; false removes one
--   overrides  tier fields to lay over the tenant's tier, for `ttl` milliseconds if that is given
local records, store = require('lib.records'), require('lib.store')
local tenants, terms = require('lib.tenants'), require('lib.terms')

local id, fields, overrides, ttl = unpack(cmsgpack.unpack(ARGV[1]))
local tenant = tenants.open(id)
local set = tenant.set or {}

for field, value in pairs(fields) do
  set[field] = value or nil
end
tenant.set, set.overrides = set, set.overrides or {}
for field, value in pairs(overrides) do
  set.overrides[field] = { value = value, till = ttl and store.now + ttl or store.NEVER }
end
terms.prune(tenant)
if store.upgrading then require('migrate.controls').write_tenant(tenant) end
terms.apply(id)
tenants.linger(id, ttl or nil)
terms.announce_change()
require('lib.agenda').catch_up(60)
records.commit()
return cmsgpack.pack(true)
