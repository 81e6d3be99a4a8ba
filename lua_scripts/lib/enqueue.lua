-- Accepts all of a send or none of it, and at most once however often it is resent.
--
-- request: { sender, serial, outline..., lanes, jobs, options }
--   outline  for a single plain job, what `lib.send` needs of it; else as many times false
--   lanes    descriptions, as `lib.filing` reads them
--   jobs     { index of its lane, task id, deliveries, extra or false }; `extra` may have `delay`, `ttl` and `follows`
--            beside what `lib.jobs` lists
--   options  false, or any of
--     broker   the broker holds the messages
--     demands  what the guards must allow, as { index of a lane, count }, if not just these jobs
--     pending  how many more tasks each tenant is to be taken to have waiting
--     dry_run  the guards spend nothing
--     dropped  jobs whose broker message was never published, or is replaced by one of these
-- ARGV[3:]   the jobs' messages
-- `token` is given for a single plain job, and stands for the sender's rules, tier and routing.
-- Returns { 'accepted', placements, { index of a duplicate, its survivor's task id } for each } or
-- { refusal, tenant, figure }.
local records = require('lib.records')

local NONE, RECEIPT_MEMORY = {}, 900000

local function is_revoked(lapses, job)
  if lapses.get('vid:' .. job.id) and require('lib.endings').revoke_reaches(job) then return true end
  for _, stamp in ipairs(job.extra.stamps or NONE) do
    if lapses.get('v' .. stamp) then return true end
  end
end

local function drop(numbers)
  local jobs, lanes = require('lib.jobs'), require('lib.lanes')
  for _, number in ipairs(numbers) do
    local job = jobs.find(number)
    local lane = job and job.lane and not job.worker and lanes.open(job.lane)
    if lane and lane.kind == 'broker' then
      lanes.remove(lane, number, job)
      jobs.unindex(number, job, lane)
      jobs.erase(number, job)
    end
  end
end

local function take_extra(job, extra)
  job.place = extra.delay and require('lib.lanes').place_after(extra.delay) or job.place
  extra.expires = extra.ttl and require('lib.store').now + extra.ttl
  if extra.body then redis.call('PERSIST', records.prefix .. extra.body) end
  extra.delay, extra.ttl, job.extra = nil, nil, extra
end

-- A retry, or a broker's message that is filed again, goes on from where the earlier job stands.
local function follow(number, job, follows)
  local jobs, extra = require('lib.jobs'), job.extra
  extra.follows, extra.checkpoint =
    nil, redis.call('COPY', jobs.checkpoint_key(follows), jobs.checkpoint_key(number)) == 1 or nil
  local earlier = jobs.find(follows)
  if not (earlier and earlier.lane) then
    -- Its place in the key's order is gone, so it is nobody's survivor.
    if extra.key then
      extra.key.merges, extra.key.quiet = nil, nil
    end
    return
  end
  extra.key, extra.postponed = earlier.extra.key, earlier.extra.postponed
  if earlier.worker and not earlier.extra.retry_job then
    -- A retry waits until the attempt that sent it has stored its RETRY, which would else land on top of the result.
    jobs.note(follows, earlier, 'retry_job', number)
    require('lib.keys').block(job)
  end
  return follows
end

-- A duplicate spends no guard.
local function demands_of(sent)
  local demands, seen = {}, {}
  for _, row in ipairs(sent) do
    local which, _, _, extra = unpack(row)
    local key = extra and extra.key
    if not (key and key.merges and (seen[key.id] or require('lib.survivors').find(key))) then
      demands[#demands + 1] = { which, 1 }
    end
    if key and key.merges then seen[key.id] = true end
  end
  return demands
end

local function refusal(specs, sent, options, is_guarded)
  for index = 1, #sent do
    local extra = sent[index][4]
    if extra and extra.body and redis.call('EXISTS', records.prefix .. extra.body) == 0 then return { 'evicted' } end
  end
  if not is_guarded then return end
  local has_guard = require('lib.store').drains > 0 or require('lib.store').upgrading
  for index = 1, #specs do
    has_guard = has_guard or specs[index].terms.max_backlog or specs[index].terms.enqueue_limit
  end
  if not has_guard then return end
  local demands = {}
  for index, demand in ipairs(options.demands or demands_of(sent)) do
    demands[index] = { specs[demand[1]], demand[2], options.pending }
  end
  return require('lib.guards').check(demands, options.dry_run)
end

-- Returns the survivor, if the job is a duplicate.
local function file(number, job, lane, message, revoked)
  local jobs, extra = require('lib.jobs'), job.extra
  if extra.key and not (extra.follows or revoked) then
    local survivor, its_number = require('lib.survivors').find(extra.key)
    if survivor then
      require('lib.keys').merge(its_number, survivor, job, lane, message)
      return survivor
    end
  end
  if message and not extra.body then records.write(records.work, 'm' .. number, message) end
  if revoked then return require('lib.endings').cancel(number, job, lane, 'revoked') end
  local follows = extra.follows and follow(number, job, extra.follows)
  if extra.key then require('lib.keys').join(number, job, follows) end
  jobs.save(number, job)
  jobs.index(number, job, lane)
  require('lib.lanes').add(lane, number, job.place)
end

-- Lets `lib.append` take the next send of this kind, if nothing but `max_backlog` could refuse or reroute it.
local function leave_token(spec, lane, token)
  local flow, tenant = require('lib.tenants').of(lane)
  local terms = spec.terms
  if
    not (terms.enqueue_limit or terms.changes_at or spec.is_rerouted)
    and (spec.given_tier or tenant.resolved) == tenant.resolved
  then
    flow.token, flow.max_backlog = token, terms.max_backlog or nil
  end
end

return function(is_guarded, sender, serial, descriptions, sent, options, token)
  options = options or NONE
  -- One read of each hash serves nearly every send.
  local shared, own = { 'format', 'store', 'offset', 'stopped_at', 's' .. sender }, {}
  for index = 1, #descriptions do
    local digest, tenant, queue = unpack(descriptions[index])
    shared[5 + index] = 'r' .. queue
    own[3 * index - 2], own[3 * index - 1], own[3 * index] =
      't' .. tenant, 'f' .. queue .. '\0' .. tenant, 'l' .. digest .. queue
  end
  for index = 1, #sent do
    shared[#shared + 1], own[#own + 1] = 'vid:' .. sent[index][2], 'i' .. sent[index][2]
  end
  records.prefetch(records.meta, shared)
  if own[1] then records.prefetch(records.work, own) end

  local store, lapses = require('lib.store'), require('lib.lapses')
  local receipt = lapses.get('s' .. sender)
  if receipt and struct.unpack('d', receipt) >= serial then return receipt:sub(9) end

  local lanes, jobs, filing = require('lib.lanes'), require('lib.jobs'), require('lib.filing')
  local specs, placements, survivors, kind = {}, {}, {}, options.broker and 'broker' or nil
  for index = 1, #descriptions do
    specs[index] = filing.read(descriptions[index])
  end
  local refused = refusal(specs, sent, options, is_guarded)
  if refused then
    -- A guard may have had some jobs expire.
    records.commit()
    return cmsgpack.pack(refused)
  end

  for index = 1, #sent do
    local which, id, deliveries, extra = unpack(sent[index])
    local lane, place = filing.lane(specs[which], kind), lanes.next_place()
    local number = string.format('%d', place)
    local job = { id = id, lane = lane.id, place = place, deliveries = deliveries, extra = jobs.NO_EXTRA }
    if extra then take_extra(job, extra) end
    if kind then placements[index] = { number, lane.queue, specs[which].terms.name } end
    local survivor = file(number, job, lane, not kind and ARGV[index + 2], is_revoked(lapses, job))
    if survivor then survivors[#survivors + 1] = { index, survivor.id } end
    if token then leave_token(specs[which], lane, token) end
  end
  if options.dropped then drop(options.dropped) end

  local reply = cmsgpack.pack({ 'accepted', placements, survivors })
  lapses.put('s' .. sender, store.now + RECEIPT_MEMORY, struct.pack('d', serial) .. reply)
  records.commit()
  return reply
end
