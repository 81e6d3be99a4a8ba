"""What an operator sets, and bringing it to bear on what already waits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..model.rates import Rate
from ..model.text import shorten
from .connection import Store
from .policy import stored, stored_allowance
from .removal import lanes_in


def _control(
    store: Store,
    scope: str,
    name: str,
    fields: Mapping[str, object],
    *,
    group: str | None = None,
    overrides: Mapping[str, object] | None = None,
    ttl: float | None = None,
) -> None:
    def record(values: Mapping[str, object]) -> dict[str, Any]:
        return {field: False if value is None else stored(value) for field, value in values.items()}

    lasts = False if ttl is None else round(ttl * 1000)
    store.call("control", (scope, name, group or False, record(fields), record(overrides or {}), lasts))


def pause(store: Store, scope: str, name: str) -> None:
    _control(store, scope, name, {"paused": True})
    # The pause holds already. This only takes the lanes out of `runnable`, and a paused queue reports none.
    if scope != "queue":
        for lanes in lanes_in(store, scope, name):
            store.call("review", {"lanes": lanes})


def drain(store: Store, scope: str, name: str) -> None:
    _control(store, scope, name, {"draining": True})


def resume(store: Store, scope: str, name: str) -> None:
    _control(store, scope, name, {"paused": None, "paused_by": None, "draining": None})


def set_tier(store: Store, tenant: str, tier: str | None) -> None:
    _control(store, "tenant", tenant, {"tier": tier})


def override(store: Store, tenant: str, fields: Mapping[str, object], ttl: float | None) -> None:
    _control(store, "tenant", tenant, {}, overrides=fields, ttl=ttl)


def remove_override(store: Store, tenant: str) -> None:
    _control(store, "tenant", tenant, {"overrides": None})


def set_task_rate(store: Store, task: str, rate: Rate | None, declared: Rate | None) -> None:
    _control(store, "task", task, {"rate": rate, "instead_of": str(declared)})


def set_limit(store: Store, name: str, group: str | None, allowance: Rate | int | None) -> None:
    fields: dict[str, Any] = dict.fromkeys(("rate", "cap", "name", "group"))
    if allowance is not None:
        fields |= {**stored_allowance(allowance), "name": name, "group": group and shorten(group)}
    _control(store, "limit", name, fields, group=group)
    if group is None:
        _review_gates(store, f"limit:{name}:")


def _review_gates(store: Store, start: str) -> None:
    for page in store.members("timers", 500):
        gates = [gate for gate in page if gate.startswith(start)]
        if gates:
            store.call("review", {"gates": gates})


def apply_policy(store: Store, version: str) -> None:
    """Looks again at every gate and tenant, after a deploy changed the policy in force."""
    _review_gates(store, "")
    for tenants in store.members("busiest", 25):
        store.call("review", {"tenants": tenants})
    # The empty id stands for the tasks that have no tenant.
    store.call("review", {"tenants": [""], "applied": version, "changed": True})


def select_tenant(store: Store, candidates: Sequence[tuple[str, str | bool]]) -> str | None:
    return store.call("select", candidates) or None
