#!lua flags=allow-oom
-- Adds to the log of operators' actions, which keeps the newest.
--
-- request: { how many to keep, entries }
local records, store = require('lib.records'), require('lib.store')

local keep, entries = unpack(cmsgpack.unpack(ARGV[1]))
for _, entry in ipairs(entries) do
  entry.at = store.now
  redis.call('LPUSH', records.prefix .. 'actions', cmsgpack.pack(entry))
end
redis.call('LTRIM', records.prefix .. 'actions', '0', keep - 1)
return cmsgpack.pack(true)
