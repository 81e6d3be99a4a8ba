#!lua flags=allow-oom
-- Adds to the log of operators' actions, which keeps the newest.
--
-- request: { how many to keep, entry }
local records, store = require('lib.records'), require('lib.store')

local keep, entry = unpack(cmsgpack.unpack(ARGV[1]))
entry.at = store.now
redis.call('LPUSH', records.prefix .. 'actions', cmsgpack.pack(entry))
redis.call('LTRIM', records.prefix .. 'actions', '0', keep - 1)
return cmsgpack.pack(true)
