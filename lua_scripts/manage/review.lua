#!lua flags=allow-oom
-- Applies a changed policy or control to one page of what already waits.
--
-- request: any of
--   gates    ids of gates to look at again
--   tenants  ids of tenants whose tier or weight may have changed
--   lanes    ids of lanes that may have been paused
--   applied  the policy version, once all of its pages are done
local records, controls, tenants = require('lib.records'), require('lib.controls'), require('lib.tenants')
local states, terms, lanes = require('lib.gate_states'), require('lib.terms'), require('lib.lanes')

local request = cmsgpack.unpack(ARGV[1])

for _, id in ipairs(request.gates or {}) do
  states.revisit(id)
end
for _, id in ipairs(request.tenants or {}) do
  if tenants.size(tenants.find(id)) > 0 then terms.apply(id) end
end
for _, id in ipairs(request.lanes or {}) do
  local lane = lanes.open(id)
  local paused = lane
    and lane.head
    and lane.kind ~= 'broker'
    and controls.covering('paused', lane.tenant, lane.queue, lane.task)
  if paused then
    require('lib.starvation').release(lane)
    require('lib.lines').park(lane, { id = paused }, 0)
  end
end
if request.applied then
  records.write(records.meta, 'applied', request.applied)
  terms.announce_change()
end
require('lib.agenda').catch_up(60)
records.commit()
return cmsgpack.pack(true)
