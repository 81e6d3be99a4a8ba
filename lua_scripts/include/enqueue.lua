-- Accepts all of a send or none of it, and at most once however often it is resent.
--
-- request: { sender, serial, broker, demands, dry run, lane specs, jobs, dropped }
--   demands  what the send guards must allow, as { lane spec, count }
--   jobs     records, each with `lane` as an index into the specs, and maybe `delay` and `ttl`
--   dropped  jobs whose broker message was never published, or is replaced by one of these
-- ARGV[3:]   the jobs' messages, unless the broker holds them
-- Returns { 'accepted', placements } or { refusal, tenant, scope, figure }.
--@include filing

local sender, serial, broker, demands, dry_run, specs, sent, dropped = unpack(request)
local RECEIPT_TTL = '900000'

local receipt_key = prefix .. 'receipt:' .. sender
local receipt = call('GET', receipt_key)
if receipt and struct.unpack('d', receipt) >= serial then return receipt:sub(9) end

local function guard()
  local wanted = {}
  for _, demand in ipairs(demands) do
    local spec = demand[1]
    local task, id = spec[1], spec[2]
    if terms_of(id, spec[3]).draining then return { 'draining', id, 'tenant', id } end
    if control('queue', queue_for(spec)).draining then return { 'draining', id, 'queue', queue_for(spec) } end
    if control('task', task).draining then return { 'draining', id, 'task', task } end
    wanted[id] = (wanted[id] or 0) + demand[2]
  end
  local gates = {}
  for id, number in pairs(wanted) do
    local terms = terms_of(id)
    if terms.max_backlog then
      local flows = (fetch(tenants, id) or NONE).flows
      if total(flows, 'waiting') + total(flows, 'scheduled') + number > terms.max_backlog then
        return { 'backlog', id, 'tenant', terms.max_backlog }
      end
    end
    if terms.enqueue_limit then
      gates[#gates + 1] = { id = 'send:' .. id, tenant = id, rate = terms.enqueue_limit, cost = number }
    end
  end
  local shut, _, wait = (dry_run and worst_refusal or admit)(gates)
  if wait == IMPOSSIBLE then return { 'oversize', shut.tenant, 'tenant', shut.rate.windows[1][2] } end
  if shut then return { 'rate', shut.tenant, 'tenant', wait } end
end

local refused = guard()
if refused then return encode(refused) end

local function is_revoked(job)
  if call('EXISTS', prefix .. 'revoked:id:' .. job.id) == 1 then return true end
  for _, stamp in ipairs(job.stamps or NONE) do
    if call('EXISTS', prefix .. 'revoked:' .. stamp) == 1 then return true end
  end
end

for _, number in ipairs(dropped) do
  local job = fetch(jobs, number)
  local lane = job and job.lane and fetch(lanes, job.lane)
  if lane and lane.broker and job.state ~= 'running' then
    take(number, job, lane)
    unindex(number, job, lane)
    erase(number)
  end
end

-- Numbers follow the clock, so none is used twice even if a failover loses the last writes.
local sequence = max(tonumber(meta[3]) or 0, now * 100)
local filed, placements = {}, {}
for index, job in ipairs(sent) do
  local lane = filed[job.lane] or lane_for(specs[job.lane], broker)
  filed[job.lane] = lane
  sequence = sequence + 1
  local number, delay = string.format('%d', sequence), job.delay
  job.lane, job.place, job.expires = lane.id, sequence, job.ttl and now + job.ttl
  job.delay, job.ttl = nil, nil
  if broker then
    placements[index] = { number, lane.queue, terms_of(lane.tenant).name }
  else
    defer('HSET', prefix .. 'messages', number, ARGV[index + 2])
  end
  if is_revoked(job) then
    cancel(number, job, lane, 'revoked')
  else
    call('SADD', prefix .. 'live:id:' .. job.id, number)
    for _, stamp in ipairs(job.stamps or NONE) do call('SADD', prefix .. 'live:' .. stamp, number) end
    if delay then make_scheduled(number, job, lane, instant + delay) else make_waiting(number, job, lane) end
  end
end
defer('HSET', KEYS[1], 'sequence', string.format('%d', sequence))

local reply = encode({ 'accepted', placements })
call('SET', receipt_key, struct.pack('d', serial) .. reply, 'PX', RECEIPT_TTL)
commit()
return reply
