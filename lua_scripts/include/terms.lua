-- The terms a tenant is served on: its tier, with what an operator set laid over it.
--@include records

local rules = decode((tonumber(meta[4]) or 0) > now and meta[5] or ARGV[2])
local by_time = rules.scheduling == 'weighted-fair-queue'

local NO_TENANT = { name = '', weight = 1 }
local known_terms, unpacked_tiers = {}, {}

local function tier_named(name)
  if not rules.tiers[name] then return end
  unpacked_tiers[name] = unpacked_tiers[name] or decode(rules.tiers[name])
  return unpacked_tiers[name]
end

local function control(scope, name)
  return fetch(controls, scope .. ':' .. name) or NONE
end

-- Drops overrides that have ended, and the whole record once nothing is set.
local function put_control(id, set)
  for field, override in pairs(set.overrides or NONE) do
    if override.till <= now then set.overrides[field] = nil end
  end
  if set.overrides and not next(set.overrides) then set.overrides = nil end
  put(controls, id, next(set) and set or nil)
end

local function read_terms(id, resolved)
  local set, tenant = control('tenant', id), fetch(tenants, id)
  local tier = tier_named(set.tier)
    or tier_named(resolved)
    or tier_named(tenant and tenant.tier)
    or tier_named(rules.default_tier)
    or NO_TENANT
  if set == NONE then return tier end

  local terms = { paused = set.paused, draining = set.draining }
  for field, value in pairs(tier) do terms[field] = value end
  for field, override in pairs(set.overrides or NONE) do
    if override.till > now then
      terms[field] = override.value
      terms.changes_at = min(terms.changes_at or NEVER, override.till)
    end
  end
  return terms
end

-- `resolved` is the tier that the caller's resolver gave, if it gave one.
local function terms_of(id, resolved)
  if id == '' then return NO_TENANT end
  local terms = known_terms[id]
  if not terms then
    terms = read_terms(id, resolved)
    known_terms[id] = terms
  end
  return terms
end

-- Under strict priority, heavier tenants sort before lighter ones whatever their clocks say.
local function band(terms)
  if rules.scheduling ~= 'strict-priority' then return 0 end
  local rank = 0
  for name in pairs(rules.tiers) do
    local tier = tier_named(name)
    if tier.weight > terms.weight then
      rank = rank + 2
    elseif tier.weight == terms.weight then
      rank = rank + 1
    end
  end
  return rank * 1e12
end
