#!lua flags=allow-oom
-- Saves a checkpoint, only for the attempt that holds the job.
--
-- request: { worker, ticket, job }
-- ARGV[3]  the checkpoint
-- Returns 'saved', 'revoked' (saved, too) or 'lease-lost'.
--@include records

local worker, ticket, number = unpack(request)
local job = fetch(jobs, number)
if not (job and job.worker == worker and job.ticket == ticket) then return encode('lease-lost') end

local key = prefix .. 'checkpoint:' .. job.id
call('SET', key, ARGV[3])
-- A broker can lose a message without a word, and then nothing would delete this.
if fetch(lanes, job.lane).broker then call('PEXPIRE', key, 30 * DAY) end
return encode(job.revoked and 'revoked' or 'saved')
