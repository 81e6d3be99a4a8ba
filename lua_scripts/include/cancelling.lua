-- Cancelling one job, whatever state it is in.
--@include jobs

-- A revoke is remembered for sends still to come, such as the later links of a chain.
local REVOKE_TTL = DAY
-- A message in the broker stays cancelled until a worker takes it.
local BROKER_REVOKE_TTL = 30 * DAY

local touched = {}

local function withdraw(number, job, lane)
  if job.state == 'running' then
    job.revoked = true
    put(jobs, number, job)
    call('SET', prefix .. 'revoked:id:' .. job.id, '1', 'PX', REVOKE_TTL)
    notify(job.worker, 'revoke ' .. job.ticket)
    return
  end
  take(number, job, lane)
  cancel(number, job, lane, 'revoked')
  if lane.broker then call('SET', prefix .. 'withdrawn:' .. number, '1', 'PX', BROKER_REVOKE_TTL) end
  touched[lane.queue] = true
end

local function touched_queues()
  local names = {}
  for name in pairs(touched) do names[#names + 1] = name end
  return names
end
