#!lua flags=allow-oom
-- Deletes a large message, unless a job has taken it over.
--
-- request: { the message's key }
local key = require('lib.records').prefix .. cmsgpack.unpack(ARGV[1])[1]

return cmsgpack.pack(redis.call('PTTL', key) >= 0 and redis.call('DEL', key))
