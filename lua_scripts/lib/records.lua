-- Small records, in two hashes: `work` has what belongs to tenants, and `meta` what they share.
-- A script reads a record once. `commit` writes all that changed, in one command a key.
--
-- KEYS[1] is the `meta` key. Every other key shares its prefix, and so its hash tag.
local call = redis.call

-- Lua cannot unpack more than some thousands of values. This is even, so that pairs stay together.
local CHUNK = 1000

local prefix = KEYS[1]:sub(1, -#'meta' - 1)
local meta = { key = KEYS[1], packed = {}, written = {} }
local work = { key = prefix .. 'work', packed = {}, written = {} }
local kinds, hooks = {}, {}

local function call_in_chunks(command, key, words)
  for first = 1, #words, CHUNK do
    call(command, key, unpack(words, first, math.min(first + CHUNK - 1, #words)))
  end
end

-- Reads several fields in one command, for `read` and `get` to find.
local function prefetch(hash, fields)
  local values, packed = call('HMGET', hash.key, unpack(fields)), hash.packed
  for index = 1, #fields do
    if packed[fields[index]] == nil then packed[fields[index]] = values[index] end
  end
end

local function read(hash, field)
  local value = hash.packed[field]
  if value == nil then
    value = call('HGET', hash.key, field)
    hash.packed[field] = value
  end
  return value
end

-- A value of false deletes the field.
local function write(hash, field, value)
  hash.packed[field], hash.written[field] = value, value
end

-- A kind of record. Its fields in the hash are `tag` and then the record's id.
local function new_kind(hash, tag, decode, encode)
  local kind = { hash = hash, tag = tag, decode = decode, encode = encode, rows = {}, changed = {} }
  kinds[#kinds + 1] = kind
  return kind
end

local function get(kind, id)
  local row = kind.rows[id]
  if row == nil then
    local packed = read(kind.hash, kind.tag .. id)
    row = packed and kind.decode(packed, id)
    kind.rows[id] = row
  end
  return row or nil
end

-- Marks the record as changed. A row of false deletes it.
local function put(kind, id, row)
  kind.rows[id], kind.changed[id] = row, true
end

-- Hooks run in the reverse order of their modules' loading, so each may still use the modules that it requires.
local function before_commit(hook)
  hooks[#hooks + 1] = hook
end

local function flush(hash)
  local sets, size, deletes = {}, 0, {}
  for field, value in pairs(hash.written) do
    if value then
      sets[size + 1], sets[size + 2], size = field, value, size + 2
    else
      deletes[#deletes + 1] = field
    end
  end
  if deletes[1] then call_in_chunks('HDEL', hash.key, deletes) end
  if size > 0 then call_in_chunks('HSET', hash.key, sets) end
end

local function commit()
  while hooks[1] do
    table.remove(hooks)()
  end
  for index = 1, #kinds do
    local kind = kinds[index]
    for id in pairs(kind.changed) do
      local row = kind.rows[id]
      kind.hash.written[kind.tag .. id] = row and kind.encode(row)
    end
  end
  flush(meta)
  flush(work)
end

return {
  prefix = prefix,
  meta = meta,
  work = work,
  call_in_chunks = call_in_chunks,
  prefetch = prefetch,
  read = read,
  write = write,
  new_kind = new_kind,
  get = get,
  put = put,
  before_commit = before_commit,
  commit = commit,
}
