-- Handing a slot processor over. Format 1 is left a lock that never ends, so that its ticks do nothing.
local records, store, old = require('lib.records'), require('lib.store'), require('migrate.old')

local call, prefix, NONE = redis.call, old.prefix, {}
local HANDED_OVER = cmsgpack.pack({ '', old.ELSEWHERE })
local slots = {}

local function done_keys(name, packed)
  local progress, names = packed and cmsgpack.unpack(packed), {}
  for _, some in ipairs(progress and { { progress }, progress.retrying, progress.failed } or NONE) do
    for _, slot in ipairs(some) do
      names[#names + 1] = 'slot_keys:' .. slot.cycle_number .. '.' .. slot.index .. ':' .. name
    end
  end
  return names
end

local function is_running(holder, held_until)
  local worker, ticket = unpack(cmsgpack.unpack(holder))
  if worker == '' then return tonumber(held_until) > store.now end
  return call('HEXISTS', prefix .. 'held:' .. worker, ticket) == 1
end

-- Returns false while a run of the old code has the lock. Later calls pass on what old commands have done since.
function slots.take(name)
  local from, to = prefix .. 'slots:' .. name, records.prefix .. 'slots:' .. name
  if store.upgrading.closing and call('EXISTS', from) == 0 then return true end
  local holder, held_until, progress, ticked, paused, epoch, paused_before, epoch_before = unpack(
    call('HMGET', from, 'holder', 'held_until', 'progress', 'ticked', 'paused', 'epoch', 'paused_before',
      'epoch_before')
  )
  if holder ~= HANDED_OVER then
    if holder and is_running(holder, held_until) then return false end
    if progress and call('HSETNX', to, 'progress', progress) == 1 then
      call('HSET', to, 'ticked', ticked)
      for _, key in ipairs(done_keys(name, progress)) do
        if call('EXISTS', prefix .. key) == 1 then call('RENAME', prefix .. key, records.prefix .. key) end
      end
    end
    call('HDEL', from, 'progress')
  elseif (epoch or '0') ~= epoch_before then
    for _, key in ipairs(done_keys(name, call('HGET', to, 'progress'))) do call('UNLINK', records.prefix .. key) end
    call('HDEL', to, 'progress')
    call('HINCRBY', to, 'epoch', '1')
  end
  if (paused or '') ~= (paused_before or '') then
    if paused then call('HSET', to, 'paused', '1') else call('HDEL', to, 'paused') end
  end
  local retries = 'slot_retries:' .. name
  call('SUNIONSTORE', records.prefix .. retries, records.prefix .. retries, prefix .. retries)
  call('DEL', prefix .. retries)
  -- An old `pause` writes 1, so each one shows as a change, and so does each `resume`.
  call('HSET', from, 'holder', HANDED_OVER, 'held_until', old.NEVER, 'epoch_before', epoch or '0')
  if call('HEXISTS', to, 'paused') == 1 then
    call('HSET', from, 'paused', '2', 'paused_before', '2')
  else
    call('HDEL', from, 'paused', 'paused_before')
  end
  if store.upgrading.closing then call('DEL', from) end
  return true
end

return slots
