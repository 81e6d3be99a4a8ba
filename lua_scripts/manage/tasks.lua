#!lua flags=allow-oom
-- Lists some of a scope's jobs, with bounded work. Changes nothing.
--
-- request: { scope, state, text, limit, part, source, cursor, in messages }; the middle ones may be false
--   text    only jobs whose id has it, or with `in messages` their message
--   part    'running', for which `source` has job numbers; or 'waiting' or 'scheduled', for which it has queues;
--           or 'id', for which it has task ids
--   cursor  { queue, bound in the catalogue, and inside a lane the last job's place and number }
--           For 'id' it is where the first id's scan stands, and comes back as { ids done with, the next one's }
-- Returns { rows, cursor }, then each row's message. The cursor is false once the source is done with.
local covers = require('lib.scopes')
local lanes, jobs, reasons, listing =
  require('lib.lanes'), require('lib.jobs'), require('lib.reasons'), require('lib.listing')

local scope, state, text, limit, part, source, cursor, in_messages = unpack(cmsgpack.unpack(ARGV[1]))
local MOST_STEPS, MOST_BYTES = 400, 1048576
local rows, reply, steps, bytes = {}, { false }, 0, 0

local function step()
  steps = steps + 1
  return steps <= MOST_STEPS and #rows < limit and bytes < MOST_BYTES
end

local only_retries = state == 'SCHEDULED_FOR_RETRY'

local function consider(number, job, lane)
  -- Before `reasons`, which looks at all of the job's gates.
  if only_retries and not job.extra.retry then return end
  local message = text and in_messages and jobs.message(number)
  bytes = bytes + #(message or '')
  local may_have_text = message and (job.extra.body or message:find(text, 1, true))
  if text and not (may_have_text or job.id:find(text, 1, true)) then return end
  local row = reasons(job, lane)
  if state and row.state ~= state then return end
  row.id, row.job, row.body, row.started_at = job.id, number, job.extra.body, job.started
  rows[#rows + 1], reply[#reply + 1] = row, jobs.message(number)
  bytes = bytes + #reply[#reply]
end

-- The cursor just after the last job that it looked at.
local after_job

-- Returns the cursor if it had to stop.
local function walk(queue, low, place, number)
  local key = listing.catalogue(part)
  while true do
    local member, lane = listing.next_lane(key, queue, scope, low, step)
    if member == nil then return end
    if not member then return lane == low and { queue, low, place, number } or { queue, lane } end
    if low ~= '[' .. member then
      place, number = nil, nil
    end
    local most = math.max((text or only_retries) and MOST_STEPS - steps or limit - #rows, 1)
    local page = covers(scope, lane) and listing.jobs(lane, part == 'scheduled', place, number, most) or {}
    low = '[' .. member
    for _, each in ipairs(page) do
      if not step() then return { queue, low, place, number } end
      local job = jobs.find(each)
      place, number = string.format('%d', job.place), each
      after_job = { queue, low, place, number }
      consider(each, job, lane)
    end
    if #page < most then
      low, place, number = '(' .. member, nil, nil
    end
  end
end

local following = false
if part == 'id' then
  local done = 0
  while done < #source and step() do
    local numbers
    numbers, cursor = jobs.page_with_id(source[done + 1], cursor)
    for _, number in ipairs(numbers) do
      consider(number, jobs.find(number), lanes.find(jobs.find(number).lane))
    end
    if not cursor then done = done + 1 end
  end
  following = { done, cursor }
elseif part == 'running' then
  for _, number in ipairs(source) do
    if not step() then break end
    local job = jobs.find(number)
    following = { number }
    if job and job.worker and covers(scope, lanes.find(job.lane)) then consider(number, job, lanes.find(job.lane)) end
  end
else
  for _, queue in ipairs(source) do
    local low, place, number = '[' .. queue .. '\0', nil, nil
    if cursor and cursor[1] == queue then
      low, place, number = unpack(cursor, 2, 4)
    end
    following = walk(queue, low, place, number) or false
    if following then break end
  end
end
-- A cursor between lanes may name another tenant's queue or task.
if scope.tenant and following and after_job then following = after_job end
reply[1] = cmsgpack.pack({ rows, following })
return reply
