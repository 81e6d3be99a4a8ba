-- An ending is a job that will not run, and is owed a Celery result. Whoever caused it writes that, or any worker.
local records, store, lapses = require('lib.records'), require('lib.store'), require('lib.lapses')
local notices, tenants, lanes = require('lib.notices'), require('lib.tenants'), require('lib.lanes')
local jobs, finished = require('lib.jobs'), require('lib.finished')

local DAY = 86400000
-- A revoke is remembered for sends still to come, such as the later links of a chain.
local REVOKE_MEMORY = DAY
-- A message in the broker stays cancelled until a worker takes it.
local BROKER_MEMORY = 30 * DAY

local endings = { queues = {}, BROKER_MEMORY = BROKER_MEMORY }

-- `verdict` is 'revoked', 'expired', 'lost', 'unreadable' or 'released'. The job must be in no lane and no index.
function endings.add(number, job, lane, verdict, detail)
  local extra = {
    task = lane.task,
    verdict = verdict,
    detail = detail,
    body = job.extra.body,
    kept = job.extra.kept,
    renamed = job.extra.renamed,
  }
  jobs.save(number, { id = job.id, extra = extra })
  redis.call('ZADD', records.prefix .. 'endings:' .. lane.queue, math.floor(store.now), number)
  redis.call('SADD', records.prefix .. 'endings', lane.queue)
  store.endings, endings.queues[lane.queue] = store.endings + 1, true
  notices.wake(lane.queue)
end

-- For a job that is in no lane and no index.
function endings.cancel(number, job, lane, verdict, detail)
  tenants.count_event(lane, 'outcome', 'cancelled')
  finished.add(job.id, number, lane, 'CANCELLED')
  endings.add(number, job, lane, verdict, detail)
end

-- `mark` is 'id:<task id>' or 'stamp:<digest>'. Senders choose ids, so a revoke can be for one `tenant`.
-- A send looks up only the mark, whose record is empty if it holds for every tenant.
function endings.remember_revoke(mark, tenant)
  local till = store.now + REVOKE_MEMORY
  if not tenant then return lapses.put('v' .. mark, till, '') end
  if lapses.get('v' .. mark) == '' then return end
  lapses.put('v' .. mark, till, 'some')
  lapses.put('vof:' .. redis.sha1hex(tenant) .. mark, till, '')
end

-- For a job whose id has a remembered revoke.
function endings.revoke_reaches(job)
  local mark = 'id:' .. job.id
  return lapses.get('v' .. mark) == '' or lapses.get('vof:' .. redis.sha1hex(lanes.find(job.lane).tenant) .. mark)
end

function endings.cancel_message(number, verdict)
  lapses.put('n' .. number, store.now + BROKER_MEMORY, verdict)
end

-- Cancels a job, whatever state it is in.
function endings.withdraw(number, job, verdict)
  if job.worker then
    jobs.note(number, job, 'revoked', true)
    endings.remember_revoke('id:' .. job.id, lanes.find(job.lane).tenant)
    notices.send(job.worker, 'revoke ' .. job.ticket)
    return
  end
  local lane = lanes.open(job.lane)
  lanes.remove(lane, number, job)
  jobs.unindex(number, job, lane)
  endings.cancel(number, job, lane, verdict)
  if lane.kind == 'broker' then endings.cancel_message(number, verdict) end
  if lane.kind == 'broker' and store.upgrading then require('migrate.jobs').withdraw_message(number) end
end

function endings.queue_names()
  local names = {}
  for name in pairs(endings.queues) do
    names[#names + 1] = name
  end
  return names
end

return endings
