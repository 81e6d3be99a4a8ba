"""How full limits are, and how worker time is shared."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .reports import TenantInfo

#: In seconds. A tenant whose tasks wait for less is getting all the worker time that it asks for.
BRIEF_WAIT = 2


@dataclass(frozen=True)
class LimitLevel:
    """One cap, or one window of a rate."""

    #: A limit's name, or for a tier's limit the name of its field.
    name: str
    #: A shortened form of the group.
    group: str | None
    allowance: str
    used: float
    capacity: float
    #: It comes from the tenant's tier, so no other tenant counts in it.
    own: bool


@dataclass(frozen=True)
class TenantShare:
    """Both shares are parts, from 0 to 1, of the worker time that the listed tenants have used lately."""

    tenant: TenantInfo
    share: float
    fair_share: float


def _wants_more(tenant: TenantInfo) -> bool:
    """More workers would not help one that a limit or a pause holds back."""
    return tenant.reason in ("queued", "no-worker") and tenant.oldest_wait >= BRIEF_WAIT


def shares_of(tenants: Sequence[TenantInfo]) -> list[TenantShare]:
    """The fair shares go by weight, and what a tenant does not need goes to the others."""
    total = sum(each.usage for each in tenants)
    used = {each.id: each.usage / total if total else 0 for each in tenants}
    wanted = {each.id: 1 if _wants_more(each) else used[each.id] for each in tenants}
    fair, left, weights = {}, 1.0, sum(each.weight for each in tenants)
    for each in sorted(tenants, key=lambda each: wanted[each.id] / each.weight):
        fair[each.id] = min(wanted[each.id], left * each.weight / weights)
        left, weights = left - fair[each.id], weights - each.weight
    return [TenantShare(each, used[each.id], fair[each.id]) for each in tenants]
