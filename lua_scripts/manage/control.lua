#!lua flags=allow-oom
-- Changes a pause, a drain, a limit or a task's rate.
--
-- request: { id, group, fields }
--   id      a scope's id, 'task:<name>', or with `group` just the limit's name
--   fields  values to set; false removes one
local records, controls, states = require('lib.records'), require('lib.controls'), require('lib.gate_states')

local id, group, fields = unpack(cmsgpack.unpack(ARGV[1]))
if group then id = states.limit_id(id, group) end
local set = controls.get(id) or {}

for field, value in pairs(fields) do
  set[field] = value or nil
end
controls.put(id, set)
states.revisit(id)
require('lib.terms').announce_change()
require('lib.agenda').catch_up(60)
records.commit()
return cmsgpack.pack(true)
