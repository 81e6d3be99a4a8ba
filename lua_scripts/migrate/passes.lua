-- Two rounds over what format 1 has no index of changes for: its controls, and its loose keys.
--
-- A pass has `cursor` and `stamp` while a round is under way, and `next_at` between rounds. `done` is the time of
-- format 1's last write when the last whole round began. While that is still its last write, nothing is read through.
local records, store, lapses = require('lib.records'), require('lib.store'), require('lib.lapses')
local old, controls = require('migrate.old'), require('migrate.controls')

local call, prefix, upgrade = redis.call, old.prefix, store.upgrading
local CONTROLS_A_PAGE, KEYS_A_PAGE, KEYS_HANDLED, DAY = 20, 200, 60, 86400000
-- In milliseconds: between rounds, and between those that only look for limiters, which do not touch `last`.
local CONTROLS_REST, KEYS_REST, LIMITERS_REST = 0, 1000, 30000
-- The revokes that the caller is to carry out.
local passes = { marks = {} }

-- `page(pass)` moves the cursor on, and returns whether the round is over. Returns whether one is under way.
local function run(name, rest, is_wanted, page)
  local pass = upgrade[name]
  if not pass.cursor then
    if not is_wanted or store.now < pass.next_at then return false end
    -- A second write in the same millisecond would leave `last` as it is.
    pass.cursor, pass.stamp = '0', upgrade.last < store.now - 2 and upgrade.last or -1
  end
  if page(pass) then pass = { done = pass.stamp, changed_before = pass.changed, next_at = store.now + rest } end
  upgrade[name] = pass
  call('HSET', old.NOTES, name, cmsgpack.pack(pass))
  return pass.cursor ~= nil
end

-- A small hash comes whole, whatever the count. So a page that has too much to do is read again.
local function controls_page(pass)
  local cursor, flat =
    unpack(call('HSCAN', pass.removed and controls.APPLIED or controls.KEY, pass.cursor, 'COUNT', '50'))
  local imported = 0
  for index = 1, #flat, 2 do
    imported = imported + (controls.import(flat[index]) and 1 or 0)
    if imported == CONTROLS_A_PAGE then break end
  end
  if imported > 0 then require('lib.terms').announce_change() end
  if imported == CONTROLS_A_PAGE then return false end
  pass.cursor = cursor
  if cursor ~= '0' or pass.removed then return cursor == '0' end
  pass.removed = true
  return controls_page(pass)
end

-- Every command of format 1 sets `changed`. Without one, only a failure can have changed a control, by pausing a queue.
local function first_controls_page(pass)
  pass.changed = not upgrade.closing and (call('HGET', old.META, 'changed') or '')
  if pass.changed ~= pass.changed_before then return controls_page(pass) end
  for _, name in ipairs(call('SMEMBERS', prefix .. 'marked_queues')) do controls.import('queue:' .. name) end
  return true
end

function passes.controls()
  local page = upgrade.controls.cursor and controls_page or first_controls_page
  return run('controls', CONTROLS_REST, upgrade.controls.done ~= upgrade.last, page)
end

-- Each takes what follows its kind in a key's name. It returns 'again' if the key is not done with, and 'work' if
-- it had to do any.
local handlers = {}

function handlers.gate(id)
  local states = require('lib.gate_states')
  if not states.get(id).is_news then return end
  states.open(id)
  states.revisit(id)
  return 'work'
end

function handlers.revoked(mark, key)
  if call('GET', key) == require('migrate.jobs').CARRIED_OUT then return end
  passes.marks[#passes.marks + 1] = mark
  return 'again'
end

function handlers.withdrawn(number, key)
  if lapses.get('n' .. number) then return end
  lapses.put('n' .. number, store.now + math.max(call('PTTL', key), 1000), 'revoked')
  return 'work'
end

function handlers.slots(name)
  local is_theirs =
    require('migrate.fleet').may_start_tasks() and call('HEXISTS', prefix .. 'slots:' .. name, 'epoch_before') == 0
  if not is_theirs and not require('migrate.slots').take(name) and upgrade.closing then return 'again' end
end

local function keep_for_its_processor(_, key)
  if upgrade.closing then call('RENAMENX', key, records.prefix .. key:sub(#prefix + 1)) end
end
handlers.slot_keys, handlers.slot_retries = keep_for_its_processor, keep_for_its_processor

-- Only one whose attempt died in the broker backlog has both no job and a time to live. Its message may come back.
function handlers.checkpoint(id, key)
  if not upgrade.closing or call('PTTL', key) < 0 then return end
  local name = require('migrate.jobs').stray_checkpoint(id)
  lapses.put('@' .. name, store.now + math.min(call('PTTL', key), 30 * DAY), '')
  call('RENAME', key, records.prefix .. name)
  call('PERSIST', records.prefix .. name)
  return 'work'
end

local function keys_page(pass)
  local pattern = prefix:gsub('[%*%?%[%]\\]', '\\%0') .. '*'
  local cursor, keys = unpack(call('SCAN', pass.cursor, 'MATCH', pattern, 'COUNT', KEYS_A_PAGE))
  local handled, again = 0, false
  for _, key in ipairs(keys) do
    local kind, rest = key:sub(#prefix + 1):match('^([%a_]+):(.*)')
    local outcome = handlers[kind] and call('EXISTS', key) == 1 and handlers[kind](rest, key)
    if upgrade.closing and outcome ~= 'again' and key ~= old.META then call('UNLINK', key) end
    handled, again = handled + (outcome and 1 or 0), again or outcome == 'again'
    if handled == KEYS_HANDLED then return false end
  end
  if not again then pass.cursor = cursor end
  return not again and cursor == '0'
end

function passes.keys()
  local is_wanted = upgrade.keys.done ~= upgrade.last or store.now > upgrade.keys.next_at + LIMITERS_REST
  return run('keys', KEYS_REST, is_wanted, keys_page)
end

return passes
