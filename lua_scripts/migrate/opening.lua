-- Opens a store whose `format` is not yet 2. While it is 1, code of both formats may be running, and
-- `store.upgrading` makes `lib` call the other modules of this folder, so that both obey one set of limits.
--
-- store.upgrading has
--   last            when format 1's code last wrote
--   controls, keys  how far each pass has come; see `migrate.passes`
--   seen            when an old standalone limiter was last noticed, or else when the upgrade began
--   late            format 2 was in use first, so a record that format 1 lacks may still be in force
--   closing         format 1 takes no more writes, and is being emptied
local records, old = require('lib.records'), require('migrate.old')

local call, meta = redis.call, records.meta
-- It stands for `last` once that is gone.
local CLOSED = -2

local function pass(packed)
  return packed and cmsgpack.unpack(packed) or { next_at = 0 }
end

-- Both formats' deadlines are on one clock: format 1's at first, and then whichever is ahead.
local function share_clock(store, time, is_first)
  local offset, last = unpack(call('HMGET', old.META, 'offset', 'last'))
  last = tonumber(last) or 0
  local old_now = math.max(time + (tonumber(offset) or 0), last)
  if is_first or old_now > store.now + 1 then
    store.now = old_now
    call('HSET', meta.key, 'offset', old_now - time)
  elseif store.now > old_now + 1 then
    call('HSET', old.META, 'offset', store.now - time)
  end
  return last
end

-- `time` is Redis's own, in milliseconds.
return function(store, time)
  local is_first = not meta.packed.format
  if is_first and not old.is_in_use() then return end
  local controls, keys, seen, late, closing, next_poll =
    unpack(call('HMGET', old.NOTES, 'controls', 'keys', 'seen', 'late', 'closing', 'next_poll'))
  local last = closing and CLOSED or share_clock(store, time, is_first)
  if is_first then
    meta.packed.format = '1'
    call('HSET', meta.key, 'format', '1')
    call('HSET', old.NOTES, 'seen', store.now)
  end
  store.upgrading = {
    last = last, controls = pass(controls), keys = pass(keys), seen = tonumber(seen) or store.now, late = late,
    closing = closing, next_poll = tonumber(next_poll) or 0,
  }
  -- Format 1 may have controls that this count has not heard of.
  store.controls = math.max(store.controls, 1)
  if not closing then records.before_commit(function() require('migrate.counts').share() end) end
end
