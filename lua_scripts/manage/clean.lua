#!lua flags=allow-oom
-- Drops those of some finished tasks' records that are too old, or beyond a count.
--
-- request: { entries, queue, retention, how many more to keep, dry run }; the middle three may be false
--   entries  { task id, serial }, the newest first
-- Returns { records kept, records dropped }.
local records, store, finished = require('lib.records'), require('lib.store'), require('lib.finished')

local entries, queue, retention, keep, dry_run = unpack(cmsgpack.unpack(ARGV[1]))
local kept, dropped = 0, 0
for _, entry in ipairs(entries) do
  local id, serial = unpack(entry)
  local record = finished.find(id)
  if record and record.serial == serial and (queue or record.queue) == record.queue then
    if (retention and record.at < store.now - retention) or (keep and kept >= keep) then
      dropped = dropped + 1
      if not dry_run then records.write(records.work, 'd' .. id, false) end
    else
      kept = kept + 1
    end
  end
end
records.commit()
return cmsgpack.pack({ kept, dropped })
