#!lua flags=allow-oom
-- Lists some failures, with bounded work. Changes nothing.
--
-- request: { scope, error, since, before, limit, task id, details, oldest first }
-- All but the scope and the limit may be false
--   since, before  times of failures, in microseconds
--   details        also return tracebacks and messages
-- Returns { failures, the time of the last that it looked at or false at the end, a time that none is later than },
-- then with `details` each one's message.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')
local covers, jobs, failures = require('lib.scopes'), require('lib.jobs'), require('lib.failures')

local scope, error_name, since, before, limit, id, details, oldest_first = unpack(cmsgpack.unpack(ARGV[1]))
local MOST_STEPS, MOST_BYTES = 300, 1048576
local oldest = (store.now - rules.retention().failed_ttl) * 1000

local key = records.prefix .. 'failed' .. (scope.tenant and ':' .. scope.tenant or '')
local low, high = string.format('(%d', since or 0), before and string.format('(%d', before) or '+inf'
local numbers = id and { records.read(records.work, 'E' .. id) or nil }
  or oldest_first and redis.call('ZRANGE', key, low, high, 'BYSCORE', 'LIMIT', '0', MOST_STEPS)
  or redis.call('ZRANGE', key, high, low, 'BYSCORE', 'REV', 'LIMIT', '0', MOST_STEPS)
local rows, reply, bytes, last = {}, { false }, 0, nil
local has_more = #numbers == MOST_STEPS
for _, number in ipairs(numbers) do
  if #rows == limit or bytes > MOST_BYTES then
    has_more = true
    break
  end
  local failure = failures.find(number)
  local is_held = failure.key and failure.key.held or false
  last = failure.at
  if
    covers(scope, failure.lane)
    and (error_name or failure.error) == failure.error
    and (is_held or failure.at > oldest)
  then
    rows[#rows + 1] = {
      job = number,
      id = failure.id,
      at = failure.at,
      error = failure.error,
      text = failure.text,
      kept = failure.kept,
      tenant = failure.lane.tenant,
      queue = failure.lane.queue,
      task = failure.lane.task,
      body = failure.body,
      holds_key = is_held,
      traceback = details and records.read(records.work, 'b' .. number) or nil,
    }
    reply[#reply + 1] = details and failure.kept and jobs.message(number) or ''
    bytes = bytes + #reply[#reply] + (details and failure.body and MOST_BYTES / 8 or 0)
  end
end
reply[1] = cmsgpack.pack({ rows, has_more and last, require('lib.lanes').horizon() + 1 })
return reply
