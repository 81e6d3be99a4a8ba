#!lua flags=allow-oom
-- Saves a checkpoint, only for the attempt that holds the job.
--
-- request: { worker, ticket, job }
-- ARGV[3]  the checkpoint
-- Returns 'saved', 'revoked' (saved, too) or 'lease-lost'. If Redis has forgotten the job, the task is to go on.
local records, jobs = require('lib.records'), require('lib.jobs')
require('lib.store')

local worker, ticket, number = unpack(cmsgpack.unpack(ARGV[1]))
local job = jobs.find(number)
if require('lib.workers').has_lost(worker, ticket, job) then return cmsgpack.pack('lease-lost') end
if not job then return cmsgpack.pack('saved') end

redis.call('SET', jobs.checkpoint_key(number), ARGV[3])
if not job.extra.checkpoint then
  jobs.note(number, job, 'checkpoint', true)
  records.commit()
end
return cmsgpack.pack(job.extra.revoked and 'revoked' or 'saved')
