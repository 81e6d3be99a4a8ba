-- From a sender's description of a job to its lane.
local store, rules, tenants, lanes =
  require('lib.store'), require('lib.rules'), require('lib.tenants'), require('lib.lanes')

local filing = {}

-- Takes the resolver's answer, if the description has one, and finds the queue. `digest` stands for all of the
-- lane's identity but the queue. `routable` means that nothing named the queue, so the tier's own takes its place.
function filing.read(description)
  local digest, tenant_id, queue, task, priority, routable, tier, age, shape, groups = unpack(description)
  local tenant = tenants.find(tenant_id)
  local is_news = tier and store.now - age >= tenant.resolved_at
  -- Only `lane` changes the record, since a guard may yet refuse the send.
  local as_resolved = is_news and tier ~= tenant.resolved and { id = tenant_id, set = tenant.set, resolved = tier }
  local terms = rules.terms(rules.of(queue), as_resolved or tenant)
  local is_rerouted = routable and terms.queue and terms.queue ~= queue
  if is_rerouted then
    queue = terms.queue
    terms = rules.terms(rules.of(queue), as_resolved or tenant)
  end
  return {
    id = digest .. queue,
    tenant = tenant_id,
    queue = queue,
    task = task,
    priority = priority,
    shape = shape,
    groups = groups,
    terms = terms,
    tier = is_news and tier,
    age = age,
    given_tier = tier,
    is_rerouted = is_rerouted,
  }
end

-- Opens the lane for what `read` returned.
function filing.lane(spec, kind)
  if spec.tier then
    local tenant = tenants.open(spec.tenant)
    if spec.tier ~= tenant.resolved and #tenant.queues > 1 then
      require('lib.terms').resolve(spec.tenant, spec.tier, spec.age)
    else
      tenant.resolved, tenant.resolved_at = spec.tier, math.floor(store.now - spec.age)
    end
  end
  return lanes.make(kind and spec.id .. '\0' .. kind or spec.id, spec, kind)
end

return filing
