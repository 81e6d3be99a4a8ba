-- Hashes of MessagePack records. Each record is read once and written once a script.
--@include base

local function hash(name)
  return { key = prefix .. name, rows = {}, changed = {} }
end

local function fetch(records, id)
  local row = records.rows[id]
  if row == nil then
    local packed = call('HGET', records.key, id)
    row = packed and decode(packed)
    records.rows[id] = row
  end
  return row or nil
end

-- A nil row deletes the record.
local function put(records, id, row)
  records.rows[id] = row or false
  records.changed[id] = true
end

-- Writes that nothing in this script reads back are gathered into one command a key.
local deferred = {}

local function defer(command, key, first, second)
  local name = command .. key
  local words = deferred[name]
  if words then
    local count = #words
    words[count + 1], words[count + 2] = first, second
  else
    deferred[name] = { command, key, first, second }
  end
end

local function save(records)
  for id in pairs(records.changed) do
    local row = records.rows[id]
    if row then
      defer('HSET', records.key, id, encode(row))
    else
      defer('HDEL', records.key, id)
    end
  end
end

local function write_deferred()
  if now > last_seen then defer('HSET', KEYS[1], 'last', now) end
  if stepped_back then defer('HSET', KEYS[1], 'offset', offset) end
  for _, words in pairs(deferred) do call(unpack(words)) end
end

local jobs, lanes, tenants, queues = hash('jobs'), hash('lanes'), hash('tenants'), hash('queues')
local policy, controls = hash('policy'), hash('controls')
