-- Both formats spend one budget. A gate's windows and hold are read from format 1's key, and written back to it.
-- Its `slots` there are those of both formats, of which `ours` are format 2's.
local store, old = require('lib.store'), require('migrate.old')

local call, NONE = redis.call, {}
-- Format 1 says nothing when a task of its own ends, so a lane that waits for that looks again this often.
local RECHECK = 100
-- A cap that admits nothing. The broker backlog divides by a cap, so it is not 0.
local SHUT = 0.5
local shared, known = {}, {}

local function record_of(id)
  if known[id] == nil then
    local packed = call('GET', old.prefix .. 'gate:' .. id)
    known[id] = packed and cmsgpack.unpack(packed)
  end
  return known[id]
end

local function old_slots(id)
  local record = record_of(id) or NONE
  return (record.slots or 0) - (record.ours or 0)
end

-- Sets `state.is_news` if format 1's code has changed it.
function shared.read(id, state)
  local record, upgrade = record_of(id), store.upgrading
  if not record and (upgrade.late or upgrade.closing) then return end
  record = record or NONE
  for name, window in pairs(record.windows or NONE) do
    state.is_news = state.is_news or window ~= (state.windows or NONE)[name]
  end
  if state.is_news and not upgrade.closing then call('HSET', old.NOTES, 'seen', store.now) end
  state.is_news = state.is_news or record.hold ~= state.hold
  state.windows, state.ends, state.hold = record.windows, record.ends, record.hold
end

function shared.write(id, state)
  local key, record = old.prefix .. 'gate:' .. id, record_of(id) or {}
  if store.upgrading.closing then return call('DEL', key) end
  local slots = old_slots(id) + (state.slots or 0)
  if slots < (record.slots or 0) then old.revisit(id) end
  record.windows, record.ends, record.hold = state.windows, state.ends, state.hold
  record.slots, record.ours = slots > 0 and slots or nil, state.slots
  local lasts = math.max(record.ends or 0, record.hold or 0, record.tail or 0) - store.now
  if record.slots or record.clock then
    call('SET', key, cmsgpack.pack(record))
  elseif lasts > 0 then
    call('SET', key, cmsgpack.pack(record), 'PX', string.format('%d', lasts + 2))
  else
    call('DEL', key)
  end
end

-- Changes format 1's own part of a gate's record.
function shared.edit(id, change)
  require('lib.gate_states').open(id)
  if record_of(id) then change(known[id]) end
end

local function running_in_old(gate, lane)
  if gate.has_slots then return old_slots(gate.id) end
  local counts = require('migrate.counts')
  return gate.id == 'queue:' .. lane.queue and counts.of_queue(lane.queue, 'running')
    or counts.of_tenant(lane.tenant, 'running')
end

local function has_earlier_job(lane, job)
  local flow = ((old.tenants.find(lane.tenant) or NONE).flows or NONE)[lane.queue]
  if not flow or flow.waiting == 0 or lane.kind == 'broker' then return false end
  local ages, before = old.prefix .. 'ages:tenant:' .. lane.tenant, string.format('(%d', job.place / 10)
  for _, id in ipairs(call('ZRANGE', ages, '-inf', before, 'BYSCORE', 'LIMIT', '0', '8')) do
    if old.lanes.find(id).queue == lane.queue then return true end
  end
end

-- Adds to a job's gates what format 1 knows: its running tasks, its holds, and its tasks that are to go first.
function shared.extend(list, lane, job)
  local hold_id, has_hold = require('lib.gates').hold_id(lane), false
  for _, gate in ipairs(list) do
    local others = gate.cap and running_in_old(gate, lane) or 0
    if others > 0 then
      gate.cap, gate.changes_at =
        math.max(gate.cap - others, SHUT), math.min(gate.changes_at or store.NEVER, store.now + RECHECK)
    end
    has_hold = has_hold or gate.id == hold_id
  end
  if not has_hold then list[#list + 1] = { id = hold_id, may_hold = true } end
  if has_earlier_job(lane, job) then
    local id = 'upgrade:' .. #lane.queue .. ':' .. lane.queue .. lane.tenant
    list[#list + 1] = { id = id, name = 'upgrade', cap = SHUT, running = 0, changes_at = store.now + RECHECK }
  end
end

return shared
