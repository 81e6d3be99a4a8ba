-- Final failures, kept with their messages and checkpoints for a time, and within a budget of bytes.
-- Past the budget, the tenant that holds the most loses its oldest. One that holds its key is never dropped.
--
-- In `work`: 'e<job>' is the record, and 'b<job>' its traceback. `failed` orders all failures by time, `droppable`
-- those that may be dropped, and `failed_groups` sorts them by error, task, queue and time. Each of the three also
-- exists for each tenant. `failed_ids` sorts them by a digest of the task's id, and then by time. In those two, a
-- member ends with the time and the job's number. `failed_bytes` has each tenant's droppable bytes.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')
local lanes, jobs = require('lib.lanes'), require('lib.jobs')

local call, prefix, work, meta = redis.call, records.prefix, records.work, records.meta
-- About what the fields and the indexes take in Redis.
local OVERHEAD, MOST_DROPS = 1100, 8
local failures = {}

function failures.find(number)
  local packed = number and records.read(work, 'e' .. number)
  return packed and cmsgpack.unpack(packed) or nil
end

function failures.holds_key(failure)
  return failure.key and failure.key.held or false
end

local function index(number, failure, change)
  local function update(name, score, member)
    if change > 0 then
      call('ZADD', prefix .. name, score, member)
    else
      call('ZREM', prefix .. name, member)
    end
  end
  local lane, at, is_held = failure.lane, string.format('%016d', failure.at), failures.holds_key(failure)
  local in_group = table.concat({ failure.error, lane.task, lane.queue, at .. number }, '\0')
  for _, suffix in ipairs({ '', ':' .. lane.tenant }) do
    update('failed' .. suffix, at, number)
    if not is_held then update('droppable' .. suffix, at, number) end
    update('failed_groups' .. suffix, '0', in_group)
  end
  update('failed_ids', '0', redis.sha1hex(failure.id):sub(1, 12) .. at .. number)
  if not is_held and tonumber(call('ZINCRBY', prefix .. 'failed_bytes', change * failure.bytes, lane.tenant)) <= 0 then
    call('ZREM', prefix .. 'failed_bytes', lane.tenant)
  end
  records.write(meta, 'failed_bytes', (records.read(meta, 'failed_bytes') or 0) + change * failure.bytes)
end

-- Also frees the key that it holds.
function failures.drop(number)
  local failure = failures.find(number)
  if not failure then return end
  index(number, failure, -1)
  records.write(work, 'e' .. number, false)
  records.write(work, 'b' .. number, false)
  if failure.checkpoint then call('UNLINK', jobs.checkpoint_key(number)) end
  local ending = jobs.find(number)
  if ending then
    jobs.note(number, ending, 'kept', nil)
  else
    jobs.erase_message(number, failure.body)
  end
  if failures.holds_key(failure) then require('lib.keys').leave(number, { id = failure.key.id }) end
end

local function budget()
  local maxmemory = tonumber(records.read(meta, 'maxmemory')) or 0
  return math.min(rules.retention().failed_bytes, maxmemory > 0 and maxmemory / 4 or math.huge)
end

-- Drops up to `most` failures that are too old or past the budget. Returns whether there may be more.
function failures.trim(most)
  local latest = string.format('%d', (store.now - rules.retention().failed_ttl) * 1000)
  local old = call('ZRANGE', prefix .. 'droppable', '-inf', latest, 'BYSCORE', 'LIMIT', '0', most)
  for _, number in ipairs(old) do
    failures.drop(number)
  end
  for _ = #old + 1, most do
    local is_over = (tonumber(records.read(meta, 'failed_bytes')) or 0) > budget()
    local tenant = is_over and call('ZRANGE', prefix .. 'failed_bytes', '-1', '-1')[1]
    if not tenant then return false end
    failures.drop(call('ZRANGE', prefix .. 'droppable:' .. tenant, '0', '0')[1])
  end
  return true
end

local function size_of(number, extra)
  local message = extra.body and call('STRLEN', prefix .. extra.body) or call('HSTRLEN', work.key, 'm' .. number)
  return message + (extra.checkpoint and call('STRLEN', jobs.checkpoint_key(number)) or 0)
end

local added = 0

-- Call it before the job leaves its indexes. `error` has a class's `name`, and maybe `text` and `traceback`.
function failures.keep(number, job, lane, error, keeps_message)
  local extra = job.extra
  local failure = {
    id = job.id,
    at = lanes.next_place(),
    error = error.name,
    bytes = OVERHEAD,
    lane = { id = (lane.id:gsub('%zalone$', '')), queue = lane.queue, tenant = lane.tenant, task = lane.task },
  }
  if keeps_message then
    jobs.note(number, job, 'kept', true)
    if extra.key and extra.key.holds then extra.key.held = true end
    failure.lane.priority, failure.lane.shape, failure.lane.groups = lane.priority, lane.shape, lane.groups
    failure.kept, failure.text, failure.deliveries, failure.key = true, error.text, job.deliveries, extra.key
    failure.costs, failure.stamps, failure.body, failure.checkpoint =
      extra.costs, extra.stamps, extra.body, extra.checkpoint
    failure.bytes = OVERHEAD + #cmsgpack.pack(failure) + #(error.traceback or '') + size_of(number, extra)
    if error.traceback then records.write(work, 'b' .. number, error.traceback) end
  end
  records.write(work, 'e' .. number, cmsgpack.pack(failure))
  index(number, failure, 1)
  added = added + 1
end

-- After the jobs that have just failed are gone.
function failures.make_room()
  if added > 0 then failures.trim(added + MOST_DROPS) end
end

return failures
