#!lua flags=allow-oom
-- Applies a changed policy or control to one page of what already waits.
--
-- request: any of
--   gates    ids of gates to look at again
--   tenants  ids of tenants whose tier or weight may have changed
--   lanes    ids of lanes that may have been paused
--   applied  the policy version, once all of its pages are done
--   changed  true to tell every worker to offer its held broker messages again
--@include turns

for _, id in ipairs(request.gates or NONE) do arm(id, now, 'XX') end
for _, id in ipairs(request.tenants or NONE) do apply_terms(id) end
for _, id in ipairs(request.lanes or NONE) do
  local lane = fetch(lanes, id)
  local paused = lane and lane.line and pausing_gate(lane)
  if paused then
    unreserve(lane)
    park(lane, paused, 0, NEVER)
  end
end
if request.applied then defer('HSET', KEYS[1], 'applied', request.applied) end
if request.changed then announce_change() end
visit_all_due(60)
commit()
return encode(true)
