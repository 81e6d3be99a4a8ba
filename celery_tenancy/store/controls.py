"""What an operator sets, and bringing it to bear on what already waits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..model.rates import Rate
from ..model.scopes import Scope
from ..model.text import shorten
from . import reports
from .connection import Store, pages
from .policy import stored, stored_allowance
from .removal import lanes_in


def _stored(values: Mapping[str, object]) -> dict[str, Any]:
    return {field: False if value is None else stored(value) for field, value in values.items()}


def _control(store: Store, name: str, fields: Mapping[str, object], group: str | None = None) -> None:
    store.call("manage/control", (name, group or False, _stored(fields)))


def _set_for_tenant(
    store: Store,
    tenant: str,
    *,
    fields: Mapping[str, object],
    overrides: Mapping[str, object],
    ttl: float | None = None,
) -> None:
    lasts = False if ttl is None else round(ttl * 1000)
    store.call("manage/tenant", (tenant, _stored(fields), _stored(overrides), lasts))


def pause(store: Store, scope: Scope) -> None:
    _control(store, scope.id, {"paused": True})
    # The pause holds already. This only takes the lanes out of `runnable`, and a paused queue reports none.
    if scope.filters.keys() != {"queue"}:
        for lanes in lanes_in(store, scope):
            store.call("manage/review", {"lanes": lanes})


def drain(store: Store, scope: Scope) -> None:
    _control(store, scope.id, {"draining": True})


def resume(store: Store, scope: Scope) -> None:
    """Ends every pause and drain within the scope."""
    for each in filter(scope.contains, reports.scopes(store)):
        _control(store, each.id, {"paused": None, "paused_by": None, "draining": None})


def set_tier(store: Store, tenant: str, tier: str | None) -> None:
    _set_for_tenant(store, tenant, fields={"tier": tier}, overrides={})


def override(store: Store, tenant: str, fields: Mapping[str, object], ttl: float | None) -> None:
    _set_for_tenant(store, tenant, fields={}, overrides=fields, ttl=ttl)


def remove_override(store: Store, tenant: str) -> None:
    _set_for_tenant(store, tenant, fields={"overrides": None}, overrides={})


def set_task_rate(store: Store, task: str, rate: Rate | None, declared: Rate | None) -> None:
    _control(store, f"task:{task}", {"rate": rate, "instead_of": str(declared)})


def set_limit(store: Store, name: str, group: str | None, allowance: Rate | int | None) -> None:
    fields: dict[str, Any] = dict.fromkeys(("rate", "cap", "name", "group"))
    if allowance is not None:
        fields |= {**stored_allowance(allowance), "name": name, "group": group and shorten(group)}
    _control(store, name if group else f"limit:{name}", fields, group)
    if group is None:
        _review_gates(store, f"limit:{name}:")


def _review_gates(store: Store, start: str) -> None:
    with store.client() as client:
        fields = (field.decode() for field, _ in client.hscan_iter(f"{store.prefix}meta", match="g*", count=500))
        gates = [field.removeprefix("g") for field in fields if field.startswith(f"g{start}")]
    for page in pages(gates):
        store.call("manage/review", {"gates": page})


def apply_policy(store: Store, version: str) -> None:
    """Looks again at every gate and tenant, after a deploy changed the policy in force."""
    _review_gates(store, "")
    for tenants in store.members("busiest", 25):
        for page in pages(tenants):
            store.call("manage/review", {"tenants": page})
    # The empty id stands for the tasks that have no tenant.
    store.call("manage/review", {"tenants": [""], "applied": version})


def select_tenant(store: Store, candidates: Sequence[tuple[str, str | bool]]) -> str | None:
    return store.call("manage/select", candidates) or None
