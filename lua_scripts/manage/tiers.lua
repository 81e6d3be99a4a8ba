#!lua flags=allow-oom
-- Applies the resolver's answers, to the tasks that wait too.
--
-- request: { { tenant, tier, age in milliseconds }, ... }
local records, tenants, terms = require('lib.records'), require('lib.tenants'), require('lib.terms')

local has_changed = false
for _, answer in ipairs(cmsgpack.unpack(ARGV[1])) do
  local id, tier, age = unpack(answer)
  has_changed = terms.resolve(id, tier, age) or has_changed
  if tenants.size(tenants.find(id)) == 0 then tenants.linger(id) end
end
if has_changed then terms.announce_change() end
require('lib.agenda').catch_up(60)
records.commit()
return cmsgpack.pack(true)
