#!lua flags=allow-oom
-- Saves a run's progress and the keys it has done, unless it lost the lock or the processor was reset.
--
-- request: { name, holder, patience, epoch, slot, keys done, slots to forget, retries taken up, unlock }
-- ARGV[3]  the progress
-- Returns false if the run must stop, else { now, paused }.
local records, store = require('lib.records'), require('lib.store')

local call, encode, decode, prefix = redis.call, cmsgpack.pack, cmsgpack.unpack, records.prefix
local now = math.floor(store.now)
local name, holder, patience, epoch, slot, done, forget, taken_up, unlock = unpack(decode(ARGV[1]))
local key = prefix .. 'slots:' .. name
local state = call('HMGET', key, 'holder', 'epoch', 'paused')

if state[1] ~= encode(holder) then return encode(false) end
if unlock then call('HDEL', key, 'holder') end
if (tonumber(state[2]) or 0) ~= epoch then return encode(false) end

call('HSET', key, 'held_until', now + patience, 'progress', ARGV[3])
records.call_in_chunks('SADD', prefix .. 'slot_keys:' .. slot .. ':' .. name, done)
for _, ended in ipairs(forget) do
  call('UNLINK', prefix .. 'slot_keys:' .. ended .. ':' .. name)
end
records.call_in_chunks('SREM', prefix .. 'slot_retries:' .. name, taken_up)
return encode({ now, state[3] ~= false })
