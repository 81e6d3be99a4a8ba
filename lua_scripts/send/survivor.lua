#!lua flags=allow-oom
-- The id of the task that a send due now would be a duplicate of, if merging would change nothing in that task.
--
-- request: a key that keeps the first arguments, as `lib.keys` describes it
local store = require('lib.store')

local job = require('lib.survivors').find(cmsgpack.unpack(ARGV[1]))
local is_due = job and (job.extra.after or job.place) <= math.max(store.now * 1000, store.sequence)
return cmsgpack.pack(is_due and not job.extra.expires and job.id or false)
