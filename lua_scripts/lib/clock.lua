-- Redis's time in milliseconds, moved by the store's offset. Tests may have stopped it.
return function(offset, stopped_at)
  local now = stopped_at and tonumber(stopped_at)
  if not now then
    local time = redis.call('TIME')
    now = time[1] * 1000 + time[2] / 1000
  end
  return offset and now + offset or now
end
