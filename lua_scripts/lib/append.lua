-- The short way for the usual send: one plain job, to a lane that is already in line. Only counts change, so this
-- touches just the first values of each record, and loads none of the scheduler.
--
-- `lib.enqueue` has done all else for an earlier send of the same kind, and left that kind's `token` on the flow.
-- Any change of the tenant's terms removes it. Returns the reply, or nothing if the send has to go the long way.
local call, pack, first_values = redis.call, cmsgpack.pack, cmsgpack.unpack_limit

local RECEIPT_MEMORY, ACCEPTED = 900000, '\147\168accepted\144\144'

local function message_field(number, is_broker)
  if not is_broker then return 'm' .. number, ARGV[3] end
end

return function(sender, serial, id, deliveries, digest, tenant_id, queue, token, is_broker)
  local meta, lane_id = KEYS[1], digest .. queue .. (is_broker and '\0broker' or '')
  local prefix, receipt_field = meta:sub(1, -#'meta' - 1), 's' .. sender
  local work, id_field = prefix .. 'work', 'i' .. id
  local tenant_field, flow_field, lane_field = 't' .. tenant_id, 'f' .. queue .. '\0' .. tenant_id, 'l' .. lane_id

  local tenant, flow, lane, twin = unpack(call('HMGET', work, tenant_field, flow_field, lane_field, id_field))
  if twin or not lane then return end
  local lane_rest, lane_waiting, takes_appends = first_values(lane, 2)
  local flow_rest, flow_waiting, tier, flow_token, max_backlog = first_values(flow, 4)
  local tenant_rest, waiting, listed, scheduled, blocked, running = first_values(tenant, 5)
  if not takes_appends or flow_token ~= token or (max_backlog and waiting + scheduled + blocked >= max_backlog) then
    return
  end

  local format, store, offset, stopped_at, receipt, revoke =
    unpack(call('HMGET', meta, 'format', 'store', 'offset', 'stopped_at', receipt_field, 'vid:' .. id))
  if format ~= '2' or revoke or not receipt then return end
  local now, last, sequence, drains = require('lib.clock')(offset, stopped_at), struct.unpack('ddd', store)
  if now < last or drains > 0 or struct.unpack('d', receipt, 9) >= serial then return end

  local place, size = math.max(math.floor(now * 1000), sequence) + 1, waiting + 1 + scheduled + blocked + running
  local number = string.format('%d', place)
  if tenant_id ~= '' and size * 8 > listed * 9 then
    listed = size
    call('ZADD', prefix .. 'busiest', string.format('%d', -size), tenant_id)
  end
  call('ZADD', prefix .. 'lane:' .. lane_id, number, number)
  call('HINCRBY', prefix .. 'counts', 'waiting\0' .. tier .. '\0' .. queue, '1')
  call(
    'HSET',
    work,
    'j' .. number,
    pack(id, lane_id, place, deliveries),
    id_field,
    number,
    lane_field,
    pack(lane_waiting + 1, true) .. lane:sub(lane_rest + 1),
    flow_field,
    pack(flow_waiting + 1, tier, token, max_backlog) .. flow:sub(flow_rest + 1),
    tenant_field,
    pack(waiting + 1, listed, scheduled, blocked, running) .. tenant:sub(tenant_rest + 1),
    message_field(number, is_broker)
  )
  local reply = is_broker and pack({ 'accepted', { { number, queue, tier } }, {} }) or ACCEPTED
  call(
    'HSET',
    meta,
    'store',
    struct.pack('dd', now, place) .. store:sub(17),
    receipt_field,
    struct.pack('dd', now + RECEIPT_MEMORY, serial) .. reply
  )
  return reply
end
