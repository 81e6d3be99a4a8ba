#!lua flags=allow-oom
-- Reads some failures, up to a bound on their bytes. Changes nothing.
--
-- request: { job numbers, scope, error or false, whether to return tracebacks and messages }
-- Returns { those that are still kept and match, how many numbers it looked at }, then each one's message.
local records, store, rules = require('lib.records'), require('lib.store'), require('lib.rules')
local covers, jobs, failures = require('lib.scopes'), require('lib.jobs'), require('lib.failures')

local numbers, scope, error_name, details = unpack(cmsgpack.unpack(ARGV[1]))
local MOST_BYTES = 1048576
local oldest = (store.now - rules.retention().failed_ttl) * 1000

local rows, reply, bytes, seen = {}, { false }, 0, 0
while seen < #numbers and bytes <= MOST_BYTES do
  seen = seen + 1
  local number = numbers[seen]
  local failure = failures.find(number)
  if
    failure
    and covers(scope, failure.lane)
    and (error_name or failure.error) == failure.error
    and (failures.holds_key(failure) or failure.at > oldest)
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
      holds_key = failures.holds_key(failure),
      traceback = details and records.read(records.work, 'b' .. number) or nil,
    }
    reply[#reply + 1] = details and failure.kept and jobs.message(number) or ''
    bytes = bytes + #reply[#reply] + (details and failure.body and MOST_BYTES / 8 or 0)
  end
end
reply[1] = cmsgpack.pack({ rows, seen })
return reply
