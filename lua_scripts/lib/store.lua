-- The store's clock and counters. Every script loads this first, and so checks the format before it writes.
--
--   now         milliseconds that never run backwards: a step back in Redis's clock goes into the offset
--   sequence    the last job number; numbers follow the clock, so none is used twice even after a failover
--   live_until  when the last lease runs out
--   next_timer  no timer is due before this
--   controls    how many pauses, drains and changed limits there are
--   endings     how many jobs are owed a result
--   finished    how many tasks have ever finished, and `forgotten` how many of their records were dropped
local records = require('lib.records')

local FORMAT, LAYOUT, NEVER = '2', 'dddddddd', 1e15

local meta = records.meta
if meta.packed.store == nil then records.prefetch(meta, { 'format', 'store', 'offset', 'stopped_at' }) end
local stored = meta.packed

if stored.format and stored.format ~= FORMAT then
  error({
    err = 'TENANCYFORMAT The store has format ' .. stored.format .. ', and this release knows only format ' .. FORMAT
      .. '. Upgrade celery-tenancy in this process.',
  })
end

local last, sequence, live_until, next_timer, controls, endings, finished, forgotten = 0, 0, 0, NEVER, 0, 0, 0, 0
if stored.store then
  last, sequence, live_until, next_timer, controls, endings, finished, forgotten = struct.unpack(LAYOUT, stored.store)
end

local offset, now = stored.offset and tonumber(stored.offset) or 0, stored.stopped_at and tonumber(stored.stopped_at)
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1000 + time[2] / 1000
end
now = now + offset

local store = {
  now = now < last and last or now, sequence = sequence, live_until = live_until, next_timer = next_timer,
  controls = controls, endings = endings, finished = finished, forgotten = forgotten, NEVER = NEVER,
}

records.before_commit(function()
  if not stored.format then records.write(meta, 'format', FORMAT) end
  if now < last then records.write(meta, 'offset', offset + last - now) end
  records.write(meta, 'store', struct.pack(
    LAYOUT, store.now, store.sequence, store.live_until, store.next_timer, store.controls, store.endings,
    store.finished, store.forgotten
  ))
end)

return store
