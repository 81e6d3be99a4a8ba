-- A send takes the short way if it can. `lib.enqueue` describes the request.
return function(is_guarded)
  local sender, serial, descriptions, sent, options = unpack(cmsgpack.unpack(ARGV[1]))
  local _, id, deliveries, extra = unpack(sent[1] or {})
  local token
  if id and not (sent[2] or extra or options) then
    local routable, tier = unpack(descriptions[1], 6, 7)
    -- The rules start with their digest.
    token = ARGV[2]:sub(3, 8) .. (routable and '+' or '-') .. (tier or '')
  end
  return token and require('lib.append')(sender, serial, descriptions[1], id, deliveries, token)
    or require('lib.enqueue')(is_guarded, sender, serial, descriptions, sent, options, token)
end
