-- Moving one job from format 1 to format 2, under its own number. The caller ends with `old_jobs.commit`.
local records, old = require('lib.records'), require('migrate.old')
local lapses, tenants, states = require('lib.lapses'), require('lib.tenants'), require('lib.gate_states')
local lanes, jobs, endings = require('lib.lanes'), require('lib.jobs'), require('lib.endings')
local filing, old_jobs = require('lib.filing'), require('migrate.old_jobs')

local call, prefix, NONE = redis.call, old.prefix, {}
local CARRIED = { 'costs', 'stamps', 'retry', 'expires', 'deaths', 'revoked', 'too_costly', 'recheck' }
local OF_REFUSAL = { 'back_at', 'refusals', 'refused_at', 'refused_by' }
local moving, opened = {}, {}

local function carry(fields, number, from, job)
  for _, field in ipairs(fields) do
    if from[field] then jobs.note(number, job, field, from[field]) end
  end
end

local function move_message(number, job, body)
  if body then
    call('PERSIST', records.prefix .. body)
    jobs.note(number, job, 'body', body)
  else
    local message = call('HGET', prefix .. 'messages', number)
    if message then records.write(records.work, 'm' .. number, message) end
  end
  call('HDEL', prefix .. 'messages', number)
  old.jobs.put(number, false)
end

-- Format 1 keeps it under the task id. An old worker may yet be the one to get a message from the broker.
local function move_checkpoint(number, job, lane)
  local from, to = prefix .. 'checkpoint:' .. job.id, jobs.checkpoint_key(number)
  if call('COPY', from, to) == 0 then return end
  call('PERSIST', to)
  jobs.note(number, job, 'checkpoint', true)
  if lane.kind ~= 'broker' and not old_jobs.with_id(job.id)[1] then call('UNLINK', from) end
end

local function lane_for(description, old_lane)
  if not opened[description] then
    opened[description] = filing.lane(filing.read(description), old_lane.broker and 'broker' or nil)
    local hold = states.get(old_lane.kin).hold
    if hold then
      local tenant = tenants.open(old_lane.tenant)
      tenant.hold_until = math.max(tenant.hold_until, hold)
    end
  end
  return opened[description]
end

local function is_revoked(job)
  if lapses.get('vid:' .. job.id) and endings.revoke_reaches(job) then return true end
  for _, stamp in ipairs(job.extra.stamps or NONE) do
    if lapses.get('v' .. stamp) then return true end
  end
end

local function has_sent_retry(number, id)
  for _, other in ipairs(old_jobs.with_id(id)) do
    if other > number and old.jobs.find(other).retry then return true end
  end
end

-- `description` is of its new lane, as `lib.filing` reads it. `body` is the key to which a large message was copied.
function moving.job(number, from, description, body)
  local lane = lane_for(description, old.lanes.find(from.lane))
  local place = from.state == 'scheduled' and from.place * 10 or math.min(from.place * 10, lanes.horizon())
  local job = { id = from.id, lane = lane.id, place = place, deliveries = from.deliveries, extra = jobs.NO_EXTRA }
  old_jobs.remove(number, from)
  if lane.kind == 'broker' then old_jobs.drop_refiled(job.id, 0, old.microseconds(number)) end
  carry(CARRIED, number, from, job)
  move_message(number, job, body)
  move_checkpoint(number, job, lane)
  jobs.save(number, job)
  jobs.index(number, job, lane)
  if from.state == 'running' then
    local outcome = has_sent_retry(number, job.id) and 'Continued' or 'Died'
    -- The rest of its worker's pool may be on another page, so it is not taken to have died alone.
    return require('lib.outcomes')({ { number, from.ticket, outcome, false, { how = 'retried' } } }, 2)
  end
  lanes.add(lane, number, place)
  if from.back_at and not lanes.is_scheduled(lane, job) then
    carry(OF_REFUSAL, number, from, job)
    tenants.count(lane, 'held', 1)
  end
  if is_revoked(job) then endings.withdraw(number, job, 'revoked') end
end

function moving.ending(number, from, queue, body)
  local job = { id = from.id, extra = jobs.NO_EXTRA }
  call('ZREM', prefix .. 'endings:' .. queue, number)
  old_jobs.count_endings(queue, -1)
  move_message(number, job, body)
  require('lib.queues').open(queue)
  endings.add(number, job, { queue = queue, task = from.task }, from.verdict, from.detail)
end

return moving
