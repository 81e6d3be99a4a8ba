-- A send takes the short way if it can. `lib.enqueue` describes the request.
local OUTLINE = 10

return function(is_guarded)
  -- The request is a short array, whose first values are read without making a table.
  local rest, sender, serial, id, deliveries, digest, tenant, queue, routable, tier, is_broker =
    cmsgpack.unpack_limit(ARGV[1], OUTLINE, 1)
  -- The rules start with their digest.
  local token = id and ARGV[2]:sub(3, 8) .. (routable and '+' or '-') .. (tier or '')
  local reply = id and require('lib.append')(sender, serial, id, deliveries, digest, tenant, queue, token, is_broker)
  if reply then return reply end
  local _, descriptions, sent, options = cmsgpack.unpack_limit(ARGV[1], 3, rest)
  return require('lib.enqueue')(is_guarded, sender, serial, descriptions, sent, options, token)
end
