#!lua flags=allow-oom
-- Adds a worker's counts to the histograms: for all time, for this minute and for this hour.
--
-- request: { worker, serial, amounts by field }
local records, store, lapses = require('lib.records'), require('lib.store'), require('lib.lapses')

local worker, serial, amounts = unpack(cmsgpack.unpack(ARGV[1]))
local MINUTE, HOUR, KEPT = 60000, 3600000, 25 * 3600000

if lapses.get('h' .. worker) == tostring(serial) then return cmsgpack.pack(true) end
lapses.put('h' .. worker, store.now + HOUR, tostring(serial))

local minute = string.format('timings:minute:%d', store.now / MINUTE)
local hour = string.format('timings:hour:%d', store.now / HOUR)
for _, name in ipairs({ 'timings', minute, hour }) do
  for field, amount in pairs(amounts) do
    redis.call('HINCRBY', records.prefix .. name, field, string.format('%d', amount))
  end
  if name ~= 'timings' and not lapses.get('@' .. name) then lapses.put('@' .. name, store.now + KEPT, '') end
end
records.commit()
return cmsgpack.pack(true)
