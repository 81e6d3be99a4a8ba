#!lua flags=allow-oom
-- Lends out a page of the tenants with work whose tier is due to be asked for again.
-- The fleet shares one cursor, so each tenant goes to one worker a round.
--
-- request: { age in milliseconds }
-- Returns { tenants, milliseconds until it is worth calling again }.
local records, store, tenants = require('lib.records'), require('lib.store'), require('lib.tenants')

local age = cmsgpack.unpack(ARGV[1])[1]
local ROUNDS_AN_AGE = 6

local cursor, next_round = cmsgpack.unpack(records.read(records.meta, 'tier_round') or cmsgpack.pack('0', 0))
if next_round > store.now then return cmsgpack.pack({ {}, next_round - store.now }) end

local page, stale = redis.call('ZSCAN', records.prefix .. 'busiest', cursor, 'COUNT', '100'), {}
for index = 1, #page[2], 2 do
  local tenant = tenants.find(page[2][index])
  local asked_at = math.max(tenant.resolved_at, tenant.asked_at)
  if tenants.size(tenant) > 0 and asked_at + age <= store.now then
    tenants.open(tenant.id).asked_at, stale[#stale + 1] = math.floor(store.now), tenant.id
  end
end
local wait = page[1] == '0' and age / ROUNDS_AN_AGE or 0
records.write(records.meta, 'tier_round', cmsgpack.pack(page[1], store.now + wait))
records.commit()
return cmsgpack.pack({ stale, wait })
