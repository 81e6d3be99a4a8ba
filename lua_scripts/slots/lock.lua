#!lua flags=allow-oom
-- Lets one run of a slot processor in at a time. An attempt holds the lock as long as its worker holds the attempt.
--
-- request: { name, holder, patience }; the holder is { worker, ticket }, with worker '' outside a worker
-- Returns false if another run has the lock, else { now, epoch, paused, slots to retry }, then the progress or ''.
local records, store = require('lib.records'), require('lib.store')

local call, encode, decode, prefix = redis.call, cmsgpack.pack, cmsgpack.unpack, records.prefix
local now = math.floor(store.now)
local name, holder, patience = unpack(decode(ARGV[1]))
if store.upgrading and not require('migrate.slots').take(name) then return { encode(false) } end
local key = prefix .. 'slots:' .. name
local state = call('HMGET', key, 'holder', 'held_until', 'epoch', 'paused', 'progress')

if state[1] and state[1] ~= encode(holder) then
  local other = decode(state[1])
  local alive = other[1] == '' and tonumber(state[2]) > now
    or call('HEXISTS', prefix .. 'held:' .. other[1], other[2]) == 1
  if alive then return { encode(false) } end
end
call('HSET', key, 'holder', encode(holder), 'held_until', now + patience, 'ticked', now)
local retries = call('SMEMBERS', prefix .. 'slot_retries:' .. name)
return { encode({ now, tonumber(state[3]) or 0, state[4] ~= false, retries }), state[5] or '' }
