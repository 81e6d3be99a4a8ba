-- A job is one send of a task. It is `waiting`, `scheduled` or `running` in one lane, until it ends.
-- Its `place` in the lane is when it became due, in hundredths of a millisecond.
--@include lines

local finished = {}

local function set_head(lane, head, place)
  if lane.line and not head then leave(lane) end
  unreserve(lane)
  lane.head, lane.place, lane.passes = head, place, nil
  moved_lanes[lane], aged_lanes[lane.id] = true, true
  if lane.gate then arm(lane.gate, now, 'XX') end
end

-- A message in the broker counts as runnable until a gate has refused it.
local function is_runnable(job, lane)
  if lane.broker then return not job.back_at end
  return lane.line and not lane.gate
end

local function make_waiting(number, job, lane)
  job.state = 'waiting'
  put(jobs, number, job)
  call('ZADD', prefix .. 'lane:' .. lane.id, job.place, number)
  count(lane, 'waiting', 1)
  if is_runnable(job, lane) then count(lane, 'runnable', 1) end
  if not lane.head or job.place < lane.place or (job.place == lane.place and number < lane.head) then
    set_head(lane, number, job.place)
  end
  if lane.broker then return end
  if not lane.line then
    local paused = pausing_gate(lane)
    if paused then park(lane, paused, 0, NEVER) else make_ready(lane) end
  elseif not lane.gate or lane.head == number then
    rouse(lane.queue, lane.side and 'all')
  end
end

local function make_scheduled(number, job, lane, at)
  job.state, job.place = 'scheduled', ceil(at) * 100
  put(jobs, number, job)
  call('ZADD', prefix .. 'lane:' .. lane.id, NEVER, number)
  call('ZADD', prefix .. 'scheduled:' .. lane.queue, ceil(at), number)
  count(lane, 'scheduled', 1)
  aged_lanes[lane.id] = true
  rouse(lane.queue)
end

-- Takes a waiting or scheduled job out of its lane.
local function take(number, job, lane)
  local key = prefix .. 'lane:' .. lane.id
  call('ZREM', key, number)
  count(lane, job.state, -1)
  if job.state == 'scheduled' then
    call('ZREM', prefix .. 'scheduled:' .. lane.queue, number)
    return
  end
  if is_runnable(job, lane) then count(lane, 'runnable', -1) end
  if lane.waiting == 0 then
    set_head(lane)
  elseif lane.head == number then
    local first = call('ZRANGE', key, '0', '0', 'WITHSCORES')
    set_head(lane, first[1], tonumber(first[2]))
  end
end

local function unindex(number, job, lane)
  call('SREM', prefix .. 'live:id:' .. job.id, number)
  for _, stamp in ipairs(job.stamps or NONE) do call('SREM', prefix .. 'live:' .. stamp, number) end
  resized_tenants[lane.tenant] = true
end

local function erase(number)
  put(jobs, number, nil)
  defer('HDEL', prefix .. 'messages', number)
end

-- A provisional record gives way to that of another job with the same id, such as a retry.
local function record_end(number, job, lane, state, provisional)
  unindex(number, job, lane)
  local key, record = prefix .. 'done:' .. job.id, encode({ state, lane.queue, lane.tenant, lane.task, number })
  if provisional then
    call('SET', key, record, 'PX', rules.status_ttl, 'NX')
  else
    call('SET', key, record, 'PX', rules.status_ttl)
    finished[#finished + 1] = prefix .. 'checkpoint:' .. job.id
  end
  finished.any = true
  defer('ZADD', prefix .. 'finished', instant + #finished / 1000, job.id)
end

-- Hands a job that will not run to whoever writes its Celery result.
local function hand_over(number, job, lane, verdict, detail)
  local queue = change_queue(lane.queue)
  queue.endings = (queue.endings or 0) + 1
  put(jobs, number, { id = job.id, task = lane.task, state = 'ended', verdict = verdict, detail = detail })
  call('ZADD', prefix .. 'endings:' .. lane.queue, now, number)
  rouse(lane.queue)
end

local function cancel(number, job, lane, verdict, detail)
  count_event('outcome', lane, 'cancelled')
  record_end(number, job, lane, 'CANCELLED')
  hand_over(number, job, lane, verdict, detail)
end

local function trim_finished()
  local key = prefix .. 'finished'
  local excess = call('ZCARD', key) - rules.status_max
  if excess > 0 then
    local oldest = call('ZPOPMIN', key, min(excess, 500))
    for index = 1, #oldest, 2 do finished[#finished + 1] = prefix .. 'done:' .. oldest[index] end
  end
  if finished[1] then call('DEL', unpack(finished)) end
  call('PEXPIRE', key, rules.status_ttl)
end

local notices = {}

local function notify(worker, notice)
  notices[#notices + 1] = { prefix .. 'worker:' .. worker, notice }
end

-- Tells workers that the broker messages they hold back may be free to start.
local function announce_change()
  defer('HSET', KEYS[1], 'changed', instant)
  notify('all', 'changed')
end

-- Ends every script that changes jobs. PUBLISH comes last, since an ACL may forbid it.
local function commit()
  update_lines()
  save_counts()
  save(jobs)
  save(controls)
  save_gates()
  write_deferred()
  if finished.any then trim_finished() end
  for _, notice in ipairs(notices) do redis.pcall('PUBLISH', notice[1], notice[2]) end
  for queue, how in pairs(roused) do
    repeat
      local sleeper = call('ZPOPMIN', prefix .. 'idle:' .. queue)[1]
    until not sleeper or (redis.pcall('PUBLISH', prefix .. 'worker:' .. sleeper, 'work') == 1 and how == 'one')
  end
end
