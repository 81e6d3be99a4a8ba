#!lua flags=allow-oom
-- Sends a slot processor back to its start. A run in progress keeps the lock, and stops at its next save.
--
-- request: { name }
local records = require('lib.records')
require('lib.store')

local call, encode, decode, prefix = redis.call, cmsgpack.pack, cmsgpack.unpack, records.prefix
local name = decode(ARGV[1])[1]
local key = prefix .. 'slots:' .. name
local packed = call('HGET', key, 'progress')
if packed then
  local progress = decode(packed)
  for _, slots in ipairs({ { progress }, progress.retrying, progress.failed }) do
    for _, slot in ipairs(slots) do
      call('UNLINK', prefix .. 'slot_keys:' .. slot.cycle_number .. '.' .. slot.index .. ':' .. name)
    end
  end
end
call('HDEL', key, 'progress')
call('HINCRBY', key, 'epoch', '1')
call('DEL', prefix .. 'slot_retries:' .. name)
return encode(true)
