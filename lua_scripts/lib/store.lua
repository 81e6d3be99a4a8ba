-- The store's clock and counters. Every script loads this first, and so checks the format before it writes.
--
--   now         milliseconds that never run backwards: a step back in Redis's clock goes into the offset
--   sequence    the last job number; numbers follow the clock, so none is used twice even after a failover
--   live_until  when the last lease runs out
--   next_timer  no timer is due before this
--   controls    how many pauses, drains and changed limits there are, and `drains` how many of those are drains
--   endings     how many jobs are owed a result
--   finished    how many tasks have ever finished, and `forgotten` how many of their records were dropped
--   upgrading   set only while format 1 is open too; see `migrate.opening`
local records = require('lib.records')

local FORMAT, LAYOUT, NEVER = '2', 'ddddddddd', 1e15

local meta = records.meta
if meta.packed.store == nil then records.prefetch(meta, { 'format', 'store', 'offset', 'stopped_at' }) end
local stored = meta.packed

if stored.format ~= FORMAT and stored.format and stored.format ~= '1' then
  error({
    err = 'TENANCYFORMAT The store has format '
      .. stored.format
      .. ', and this release knows only format '
      .. FORMAT
      .. '. Upgrade celery-tenancy in this process.',
  })
end

local last, sequence, drains, live_until, next_timer, controls, endings, finished, forgotten =
  0, 0, 0, 0, NEVER, 0, 0, 0, 0
if stored.store then
  last, sequence, drains, live_until, next_timer, controls, endings, finished, forgotten =
    struct.unpack(LAYOUT, stored.store)
end

local now = require('lib.clock')(stored.offset, stored.stopped_at)
local store = {
  now = now < last and last or now,
  sequence = sequence,
  drains = drains,
  live_until = live_until,
  next_timer = next_timer,
  controls = controls,
  endings = endings,
  finished = finished,
  forgotten = forgotten,
  NEVER = NEVER,
}

records.before_commit(function()
  if not stored.format then records.write(meta, 'format', FORMAT) end
  if now < last then records.write(meta, 'offset', (stored.offset or 0) + last - now) end
  records.write(
    meta,
    'store',
    struct.pack(
      LAYOUT,
      store.now,
      store.sequence,
      store.drains,
      store.live_until,
      store.next_timer,
      store.controls,
      store.endings,
      store.finished,
      store.forgotten
    )
  )
end)

if stored.format ~= FORMAT then require('migrate.opening')(store, now - (stored.offset or 0)) end

return store
