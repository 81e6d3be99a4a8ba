#!lua flags=allow-oom
-- Leaves announcements for a queue's workers, or takes a page of them. No guarantee rests on this list.
--
-- request: { queue, how many of the newest to keep (0 for all), how many to take }
-- ARGV[3:] the announcements to add

local queue, keep, take = unpack(cmsgpack.unpack(ARGV[1]))
local prefix = KEYS[1]:sub(1, -#'meta' - 1)
local key, DAY = prefix .. 'announcements:' .. queue, 86400
if take > 0 then return redis.call('LPOP', key, take) or {} end

for index = 3, #ARGV do
  redis.call('RPUSH', key, ARGV[index])
end
redis.call('LTRIM', key, 0 - keep, -1)
redis.call('EXPIRE', key, DAY)
redis.pcall('PUBLISH', prefix .. 'worker:all', 'announce ' .. queue)
return {}
