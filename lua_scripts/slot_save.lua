#!lua flags=allow-oom
-- Saves a run's progress and the keys it has done, unless it lost the lock or the processor was reset.
--
-- request: { name, holder, patience, epoch, slot, keys done, slots to forget, retries taken up, unlock }
-- ARGV[3]  the progress
-- Returns false if the run must stop, else { now, paused }.
--@include base

local name, holder, patience, epoch, slot, done, forget, taken_up, unlock = unpack(request)
local key = prefix .. 'slots:' .. name
local state = call('HMGET', key, 'holder', 'epoch', 'paused')

if state[1] ~= encode(holder) then return encode(false) end
if unlock then call('HDEL', key, 'holder') end
if (tonumber(state[2]) or 0) ~= epoch then return encode(false) end

call('HSET', key, 'held_until', now + patience, 'progress', ARGV[3])
if done[1] then call('SADD', prefix .. 'slot_keys:' .. slot .. ':' .. name, unpack(done)) end
for _, ended in ipairs(forget) do call('UNLINK', prefix .. 'slot_keys:' .. ended .. ':' .. name) end
if taken_up[1] then call('SREM', prefix .. 'slot_retries:' .. name, unpack(taken_up)) end
return encode({ now, state[3] ~= false })
