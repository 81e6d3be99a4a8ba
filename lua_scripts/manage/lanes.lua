#!lua flags=allow-oom
-- The task of each of some lanes that still exist.
--
-- request: lane ids
local lanes, tasks = require('lib.lanes'), {}

for _, id in ipairs(cmsgpack.unpack(ARGV[1])) do tasks[#tasks + 1] = (lanes.find(id) or {}).task end
return cmsgpack.pack(tasks)
