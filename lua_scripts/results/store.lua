#!lua
-- Stores and announces a task's result as Celery's Redis backend does, unless the task has a state already.
--
-- KEYS[1]  the result's key
-- request: the seconds until it expires, or 0
-- ARGV[3]  the result
local expires = cmsgpack.unpack(ARGV[1])
if not redis.call('SET', KEYS[1], ARGV[3], 'NX', unpack(expires > 0 and { 'EX', expires } or {})) then return 0 end
redis.call('PUBLISH', KEYS[1], ARGV[3])
return 1
