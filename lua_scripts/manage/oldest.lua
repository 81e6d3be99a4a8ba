#!lua flags=allow-oom
-- The tenants of the lanes that have waited longest, roughly in order. Changes nothing.
--
-- request: { queue names, how many lanes to look at in each }
-- Returns { place, tenant id } for each lane.
local records, lanes = require('lib.records'), require('lib.lanes')

local names, count = unpack(cmsgpack.unpack(ARGV[1]))
local rows = {}
for _, name in ipairs(names) do
  for _, id in ipairs(redis.call('ZRANGE', records.prefix .. 'lanes:queue:' .. name, 0, count - 1)) do
    local lane = lanes.find(id)
    if lane.head and lane.tenant ~= '' then rows[#rows + 1] = { lane.place, lane.tenant } end
  end
end
return cmsgpack.pack(rows)
