-- The send guards: drains, `max_backlog` and `enqueue_limit`.
local rules, tenants = require('lib.rules'), require('lib.tenants')

local guards = {}

local function is_full(tenant, count, most)
  if require('lib.store').upgrading then count = count + require('migrate.counts').backlog(tenant.id) end
  return tenant.waiting + tenant.scheduled + tenant.blocked + count > most
end

-- `demands` is { spec, count, pending } for each kind of job. Returns nothing, or { refusal, tenant, figure }.
function guards.check(demands, dry_run)
  local wanted, terms_of, gates, pending = {}, {}, {}, 0
  for _, demand in ipairs(demands) do
    local spec, count, more = unpack(demand)
    pending = more or 0
    local tenant = tenants.find(spec.tenant)
    local draining = require('lib.controls').covering('draining', spec.tenant, spec.queue, spec.task)
    if draining then return { 'draining', spec.tenant, draining } end
    local is_guess = rules.of(spec.queue).has_resolver and not (spec.tier or tenant.resolved or tenant.set)
    if not is_guess then
      wanted[spec.tenant], terms_of[spec.tenant] = (wanted[spec.tenant] or 0) + count, spec.terms
    end
  end
  for id, count in pairs(wanted) do
    local terms, tenant = terms_of[id], tenants.find(id)
    if terms.max_backlog and is_full(tenant, count + pending, terms.max_backlog) then
      -- Some of them may have expired while every worker was busy.
      require('lib.agenda').run_own(id, 50)
      if is_full(tenant, count + pending, terms.max_backlog) then return { 'backlog', id, terms.max_backlog } end
    end
    if terms.enqueue_limit then
      gates[#gates + 1] = { id = 'send:' .. id, tenant = id, rate = terms.enqueue_limit, cost = count }
    end
  end
  if not gates[1] then return end
  local admission = require('lib.admission')
  local shut, _, wait = (dry_run and admission.worst_refusal or admission.admit)(gates, 1)
  if wait == admission.IMPOSSIBLE then return { 'oversize', shut.tenant, shut.rate.windows[1][2] } end
  if shut then return { 'rate', shut.tenant, wait } end
end

return guards
