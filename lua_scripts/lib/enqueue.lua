-- Accepts all of a send or none of it, and at most once however often it is resent.
--
-- request: { sender, serial, lanes, jobs, options }
--   lanes    descriptions, as `lib.filing` reads them
--   jobs     { index of its lane, task id, deliveries, extra or false }; `extra` may have `delay`, `ttl` and `follows`
--   options  false, or any of
--     broker   the broker holds the messages
--     demands  what the guards must allow, as { index of a lane, count }, if not just these jobs
--     pending  how many more tasks each tenant is to be taken to have waiting
--     dry_run  the guards spend nothing
--     dropped  jobs whose broker message was never published, or is replaced by one of these
-- ARGV[3:]   the jobs' messages
-- Returns { 'accepted', placements } or { refusal, tenant, figure }.
local records = require('lib.records')

local NONE, RECEIPT_MEMORY = {}, 900000

local function is_revoked(lapses, job)
  if lapses.get('vid:' .. job.id) then return true end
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

-- Returns the job's place.
local function take_extra(number, job, extra, is_in_broker)
  local jobs = require('lib.jobs')
  local place = extra.delay and require('lib.lanes').place_after(extra.delay)
  extra.expires = extra.ttl and require('lib.store').now + extra.ttl
  if extra.follows and redis.call('COPY', jobs.checkpoint_key(extra.follows), jobs.checkpoint_key(number)) == 1 then
    extra.checkpoint = true
  end
  if extra.body then redis.call('PERSIST', records.prefix .. extra.body) end
  local earlier = extra.follows and jobs.find(extra.follows)
  if earlier and earlier.worker and not (earlier.extra.retry_job or is_in_broker) then
    -- A retry waits until the attempt that sent it has stored its RETRY, which would else land on top of the result.
    jobs.note(extra.follows, earlier, 'retry_job', number)
    extra.after, place = place or job.place, require('lib.lanes').NO_PLACE
  end
  extra.delay, extra.ttl, extra.follows = nil, nil, nil
  job.extra = next(extra) and extra or job.extra
  return place
end

local function refusal(specs, sent, options, is_guarded)
  for index = 1, #sent do
    local extra = sent[index][4]
    if extra and extra.body and redis.call('EXISTS', records.prefix .. extra.body) == 0 then return { 'evicted' } end
  end
  if not is_guarded then return end
  local has_guard = require('lib.store').controls > 0
  for index = 1, #specs do has_guard = has_guard or specs[index].terms.max_backlog or specs[index].terms.enqueue_limit end
  if not has_guard then return end
  local demands = {}
  for index, demand in ipairs(options.demands or sent) do
    demands[index] = { specs[demand[1]], options.demands and demand[2] or 1, options.pending }
  end
  return require('lib.guards').check(demands, options.dry_run)
end

return function(is_guarded)
  local sender, serial, descriptions, sent, options = unpack(cmsgpack.unpack(ARGV[1]))
  options = options or NONE
  -- One read of each hash serves nearly every send.
  local shared, own = { 'format', 'store', 'offset', 'stopped_at', 's' .. sender }, {}
  for index = 1, #descriptions do
    local digest, tenant, queue = unpack(descriptions[index])
    shared[5 + index] = 'r' .. queue
    own[3 * index - 2], own[3 * index - 1], own[3 * index] = 't' .. tenant, 'f' .. queue .. '\0' .. tenant, 'l' .. digest .. queue
  end
  for index = 1, #sent do shared[#shared + 1], own[#own + 1] = 'vid:' .. sent[index][2], 'i' .. sent[index][2] end
  records.prefetch(records.meta, shared)
  if own[1] then records.prefetch(records.work, own) end

  local store, lapses = require('lib.store'), require('lib.lapses')
  local receipt = lapses.get('s' .. sender)
  if receipt and struct.unpack('d', receipt) >= serial then return receipt:sub(9) end

  local lanes, jobs, filing = require('lib.lanes'), require('lib.jobs'), require('lib.filing')
  local specs, placements, kind = {}, {}, options.broker and 'broker' or nil
  for index = 1, #descriptions do specs[index] = filing.read(descriptions[index]) end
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
    if extra then job.place = take_extra(number, job, extra, kind) or place end
    if kind then
      placements[index] = { number, lane.queue, specs[which].terms.name }
    elseif not job.extra.body then
      records.write(records.work, 'm' .. number, ARGV[index + 2])
    end
    if is_revoked(lapses, job) then
      if job.extra.checkpoint then redis.call('UNLINK', jobs.checkpoint_key(number)) end
      require('lib.endings').cancel(number, job, lane, 'revoked')
    else
      jobs.save(number, job)
      jobs.index(number, job, lane)
      lanes.add(lane, number, job.place)
    end
  end
  if options.dropped then drop(options.dropped) end

  local reply = cmsgpack.pack({ 'accepted', placements })
  lapses.put('s' .. sender, store.now + RECEIPT_MEMORY, struct.pack('d', serial) .. reply)
  records.commit()
  return reply
end
