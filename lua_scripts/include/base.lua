-- What every script starts from: its request, the key prefix and the time.
--
-- KEYS[1]  the `meta` key; every other key shares its prefix and hash tag
-- ARGV[1]  the request, in MessagePack
-- ARGV[2]  the caller's rules, used while no live worker has published any
-- ARGV[3:] opaque payloads

local call, encode, decode = redis.call, cmsgpack.pack, cmsgpack.unpack
local min, max, ceil = math.min, math.max, math.ceil

local NEVER, DAY = 1e15, 86400000
local NONE = {}

local prefix = KEYS[1]:sub(1, -#'meta' - 1)
local request = decode(ARGV[1])
local meta = call('HMGET', KEYS[1], 'offset', 'last', 'sequence', 'live_until', 'rules', 'stopped_at')

-- Milliseconds that never run backwards: a step back in Redis's clock goes into the offset.
local offset, last_seen = tonumber(meta[1]) or 0, tonumber(meta[2]) or 0
local instant
do
  local time = call('TIME')
  instant = (tonumber(meta[6]) or time[1] * 1000 + time[2] / 1000) + offset
end
local stepped_back = instant < last_seen
if stepped_back then
  offset = offset + ceil(last_seen - instant)
  instant = last_seen
end
local now = math.floor(instant)
