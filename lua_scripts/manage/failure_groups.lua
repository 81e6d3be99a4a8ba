#!lua flags=allow-oom
-- Counts the failures in some groups of one error, task and queue. Changes nothing.
--
-- request: { tenant or false, the bound to go on from }
-- Returns { { error, task, queue, count } for each group, the bound to go on from or false }.
local records = require('lib.records')

local tenant, low = unpack(cmsgpack.unpack(ARGV[1]))
local MOST_GROUPS = 200
local key, rows = records.prefix .. 'failed_groups' .. (tenant and ':' .. tenant or ''), {}

while #rows < MOST_GROUPS do
  local member = redis.call('ZRANGE', key, low, '+', 'BYLEX', 'LIMIT', '0', '1')[1]
  if not member then return cmsgpack.pack({ rows, false }) end
  local group, error_name, task, queue = member:match('^((.*)%z(%Z*)%z(%Z*))%z%d*$')
  low = '(' .. group .. '\1'
  rows[#rows + 1] = { error_name, task, queue, redis.call('ZLEXCOUNT', key, '[' .. member, low) }
end
return cmsgpack.pack({ rows, low })
