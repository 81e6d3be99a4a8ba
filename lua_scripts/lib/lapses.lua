-- Records in `meta` that lapse. None has a TTL, since a `volatile-*` policy could then evict it early.
-- Each starts with the time at which it lapses. The index may be early, and the sweep then moves it on.
local records, store = require('lib.records'), require('lib.store')

local INDEX = records.prefix .. 'lapses'
local lapses = {}

local function lapses_at(packed)
  return (struct.unpack('d', packed))
end

-- Deletes up to `most` lapsed records, and returns how many it looked at.
function lapses.sweep(most)
  local due = redis.call('ZRANGE', INDEX, '-inf', store.now, 'BYSCORE', 'LIMIT', '0', most)
  for _, field in ipairs(due) do
    local packed = records.read(records.meta, field)
    local at = packed and lapses_at(packed) or 0
    if at > store.now and at < store.NEVER then
      redis.call('ZADD', INDEX, math.ceil(at), field)
    else
      redis.call('ZREM', INDEX, field)
      if at <= store.now then
        records.write(records.meta, field, false)
        -- Such a record stands for a key of that name.
        if field:sub(1, 1) == '@' then redis.call('UNLINK', records.prefix .. field:sub(2)) end
      end
    end
  end
  return #due
end

-- The record's payload, unless it has lapsed.
function lapses.get(field)
  local packed = records.read(records.meta, field)
  return packed and lapses_at(packed) > store.now and packed:sub(9) or nil
end

local swept = false

function lapses.put(field, at, payload)
  local before = records.read(records.meta, field)
  local packed = at > store.now and struct.pack('d', at) .. payload
  if packed or before then records.write(records.meta, field, packed) end
  if packed and at < store.NEVER and not (before and lapses_at(before) < store.NEVER) then
    redis.call('ZADD', INDEX, math.ceil(at), field)
    -- Whoever adds also clears up, since there may be no worker to do it.
    if not swept then
      swept = true
      lapses.sweep(4)
    end
  end
end

return lapses
