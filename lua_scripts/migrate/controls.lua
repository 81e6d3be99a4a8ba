-- What operators set holds in both formats, whichever release's command set it.
--
-- Format 2 writes its changes into format 1's `controls`. Format 1's own changes show as a difference between that
-- hash and `upgrade:controls`, the copy that was last applied. Until a pass has applied one, it is read through.
local store, old = require('lib.store'), require('migrate.old')

local call, pack = redis.call, cmsgpack.pack
local KEY, APPLIED = old.prefix .. 'controls', old.NOTES .. ':controls'
local FLAGS, TERMS = { 'paused', 'paused_by', 'draining' }, { 'tier', 'overrides' }
local FIELDS = { task = { 'rate', 'instead_of' }, limit = { 'rate', 'cap', 'name', 'group' } }
local shared = { KEY = KEY, APPLIED = APPLIED }

local function is_same(one, other)
  if type(one) ~= 'table' or type(other) ~= 'table' then return one == other end
  for field, value in pairs(one) do
    if not is_same(value, other[field]) then return false end
  end
  for field in pairs(other) do
    if one[field] == nil then return false end
  end
  return true
end

local function read(key, id)
  local packed = call('HGET', key, id)
  return packed and cmsgpack.unpack(packed) or {}
end

-- Format 1's record for a control, and its fields there. A scope with several parts has none.
local function counterpart(id)
  local kind = id:match('^%a+')
  if kind ~= 'scope' then return FIELDS[kind] and id, FIELDS[kind] end
  local queue, task, tenant = id:match('^scope:(%Z*)%z(%Z*)%z(.*)')
  if task .. tenant == '' then return queue ~= '' and 'queue:' .. queue, FLAGS end
  if queue .. tenant == '' then return 'task:' .. task, FLAGS end
  if queue .. task == '' then return 'tenant:' .. tenant, FLAGS end
end

local function overlay(old_id, fields, own)
  if not old_id or store.upgrading.controls.done == store.upgrading.last then return own end
  local current, applied, set = read(KEY, old_id), read(APPLIED, old_id), own or {}
  for _, field in ipairs(fields) do
    if not is_same(current[field], applied[field]) then
      -- Format 2 may store what it reads here, so the field must differ until a pass, even if it is changed back.
      set[field], applied[field] = current[field], false
      call('HSET', APPLIED, old_id, pack(applied))
    end
  end
  return next(set) and set or nil
end

-- Returns whether that changed the record.
local function write(key, id, fields, set)
  local record, has_changed = read(key, id), false
  for _, field in ipairs(fields) do
    has_changed = has_changed or not is_same(record[field], set[field])
    record[field] = set[field]
  end
  if next(record) then call('HSET', key, id, pack(record)) else call('HDEL', key, id) end
  return has_changed
end

local function export(old_id, fields, set)
  if store.upgrading.closing then return end
  write(APPLIED, old_id, fields, set)
  if not write(KEY, old_id, fields, set) then return end
  call('HSET', old.META, 'changed', store.now)
  old.revisit(old_id)
  redis.pcall('PUBLISH', old.prefix .. 'worker:all', 'changed')
  redis.pcall('PUBLISH', old.prefix .. 'worker:all', 'work')
end

function shared.read(id, own)
  local old_id, fields = counterpart(id)
  return overlay(old_id, fields, own or nil) or false
end

function shared.write(id, set)
  local old_id, fields = counterpart(id)
  if old_id then return export(old_id, fields, set) end
  if set.paused and require('migrate.fleet').may_start_tasks() then
    error({
      err = 'TENANCYFORMAT Workers of the previous release are still starting tasks, and they can pause only a whole'
        .. ' tenant, queue or task. Pause one of those, or upgrade the workers first.',
    })
  end
end

function shared.read_tenant(id, own)
  return overlay('tenant:' .. id, TERMS, own)
end

function shared.write_tenant(tenant)
  export('tenant:' .. tenant.id, TERMS, tenant.set or {})
end

local function apply(id)
  local controls = require('lib.controls')
  controls.put(id, controls.get(id) or {})
  require('lib.gate_states').revisit(id)
end

local function apply_terms(id)
  local tenants, terms = require('lib.tenants'), require('lib.terms')
  local tenant = tenants.open(id)
  if tenant.set then terms.prune(tenant) end
  terms.apply(id)
  tenants.linger(id)
end

-- Makes what format 1 has under this id format 2's own. Returns whether there was a difference.
function shared.import(old_id)
  local packed = call('HGET', KEY, old_id)
  if packed == call('HGET', APPLIED, old_id) then return false end
  local kind, name = old_id:match('^(%a+):(.*)')
  local scope_id = require('lib.controls').scope_id
  if kind == 'tenant' then
    apply_terms(name)
    apply(scope_id(name, '', ''))
  elseif kind == 'queue' then
    apply(scope_id('', name, ''))
  elseif kind == 'task' then
    apply(scope_id('', '', name))
    apply(old_id)
  else
    apply(old_id)
    -- Any of the limit's groups may wait, so a worker is to look at every gate, as after a deploy.
    call('HINCRBY', require('lib.records').meta.key, 'version', '1')
  end
  packed = call('HGET', KEY, old_id)
  if packed then call('HSET', APPLIED, old_id, packed) else call('HDEL', APPLIED, old_id) end
  return true
end

return shared
