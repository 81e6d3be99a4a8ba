#!lua flags=allow-oom
-- Which of some sends would be duplicates now. Changes nothing.
--
-- request: keys, as `lib.keys` describes them
-- Returns the ids of those that have a survivor.
local survivors, found = require('lib.survivors'), {}

for _, key in ipairs(cmsgpack.unpack(ARGV[1])) do
  found[#found + 1] = survivors.find(key) and key.id or nil
end
return cmsgpack.pack(found)
