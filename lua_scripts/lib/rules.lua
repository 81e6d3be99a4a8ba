-- The tiers in force for a queue, and the terms that they give a tenant.
--
-- ARGV[2] has the caller's rules, which serve for a queue that has no live worker.
local records, store = require('lib.records'), require('lib.store')

local rules = {}
local NO_TIER = { name = '', weight = 1 }
local by_text, by_queue = {}, {}

local function decode(text)
  local found = by_text[text]
  if not found then
    local _, scheduling, default_tier, has_resolver, preempt_after, retention, tiers = unpack(cmsgpack.unpack(text))
    found = {
      by_time = scheduling == 'weighted-fair-queue',
      strict = scheduling == 'strict-priority',
      tiers = tiers,
      default_tier = default_tier,
      has_resolver = has_resolver,
      preempt_after = preempt_after,
      retention = retention,
    }
    by_text[text] = found
  end
  return found
end

rules.decode = decode

-- With no queue, the caller's.
function rules.of(queue)
  if not queue then return decode(ARGV[2]) end
  local found = by_queue[queue]
  if not found then
    found = decode(store.live_until > store.now and records.read(records.meta, 'r' .. queue) or ARGV[2])
    by_queue[queue] = found
  end
  return found
end

local retention

-- How much is kept of the past. It is the same for all queues, so the most that any live worker asks for holds.
function rules.retention()
  if not retention then
    local packed = records.read(records.meta, 'retention') or rules.of(nil).retention
    local status_ttl, status_max, failed_ttl, failed_bytes, usage_ttl = unpack(cmsgpack.unpack(packed))
    retention = {
      status_ttl = status_ttl,
      status_max = status_max,
      failed_ttl = failed_ttl,
      failed_bytes = failed_bytes,
      usage_ttl = usage_ttl,
    }
  end
  return retention
end

local function tier_named(in_force, name)
  local tier = in_force.tiers[name]
  if type(tier) == 'string' then
    tier = cmsgpack.unpack(tier)
    in_force.tiers[name] = tier
  end
  return tier
end

function rules.tier(in_force, name)
  return tier_named(in_force, name) or NO_TIER
end

-- The tenant's tier, with an operator's overrides laid over it. `changes_at` is when the first of those ends.
function rules.terms(in_force, tenant)
  if tenant.id == '' then return NO_TIER end
  local set = tenant.set
  local tier = set and tier_named(in_force, set.tier)
    or tier_named(in_force, tenant.resolved)
    or tier_named(in_force, in_force.default_tier)
    or NO_TIER
  if not (set and set.overrides) then return tier end

  local terms = {}
  for field, value in pairs(tier) do
    terms[field] = value
  end
  for field, override in pairs(set.overrides) do
    if override.till > store.now then
      terms[field], terms.changes_at = override.value, math.min(terms.changes_at or store.NEVER, override.till)
    end
  end
  return terms
end

-- Under strict priority, lower bands go first whatever their clocks say.
function rules.band(in_force, weight)
  if not in_force.strict then return 0 end
  local band = 0
  for name in pairs(in_force.tiers) do
    local other = tier_named(in_force, name).weight
    band = band + (other > weight and 2 or other == weight and 1 or 0)
  end
  return band
end

return rules
