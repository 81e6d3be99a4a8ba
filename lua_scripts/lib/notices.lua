-- Telling workers. An ACL may forbid PUBLISH, and workers then poll.
local records = require('lib.records')

local prefix = records.prefix
local notices = {}

-- By the queue's name: 'one' idle worker is to be woken, or 'all' if only some can use the news.
notices.wanted = {}
-- The group of a calling worker that is going to sleep. It knows of all that this script did.
notices.watcher = false

function notices.send(worker, notice)
  return redis.pcall('PUBLISH', prefix .. 'worker:' .. worker, notice) == 1
end

-- Returns whether a worker of the group heard.
function notices.wake_group(group, how)
  local heard = false
  repeat
    local sleeper = redis.call('ZPOPMIN', prefix .. 'idle:' .. group)[1]
    heard = sleeper and notices.send(sleeper, 'work') or heard
  until not sleeper or (heard and how ~= 'all')
  return heard
end

function notices.wake(queue, how)
  notices.wanted[queue] = notices.wanted[queue] == 'all' and 'all' or how or 'one'
end

records.before_commit(function()
  for name, how in pairs(notices.wanted) do
    local queue = require('lib.queues').find(name)
    local shares = queue and queue.shares or {}
    if how == 'all' or not shares[notices.watcher] then
      for group in pairs(shares) do
        if notices.wake_group(group, how) and how == 'one' then break end
      end
    end
  end
end)

return notices
