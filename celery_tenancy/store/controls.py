"""What an operator sets, and bringing it to bear on what already waits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..rules.rates import Rate
from ..rules.text import shorten
from .link import Link
from .policy import stored, stored_allowance
from .removal import lanes_in


def _control(
    link: Link,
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
    link.call("control", (scope, name, group or False, record(fields), record(overrides or {}), lasts))


def pause(link: Link, scope: str, name: str) -> None:
    _control(link, scope, name, {"paused": True})
    # The pause holds already. This only takes the lanes out of `runnable`, and a paused queue reports none.
    if scope != "queue":
        for lanes in lanes_in(link, scope, name):
            link.call("review", {"lanes": lanes})


def drain(link: Link, scope: str, name: str) -> None:
    _control(link, scope, name, {"draining": True})


def resume(link: Link, scope: str, name: str) -> None:
    _control(link, scope, name, {"paused": None, "paused_by": None, "draining": None})


def set_tier(link: Link, tenant: str, tier: str | None) -> None:
    _control(link, "tenant", tenant, {"tier": tier})


def override(link: Link, tenant: str, fields: Mapping[str, object], ttl: float | None) -> None:
    _control(link, "tenant", tenant, {}, overrides=fields, ttl=ttl)


def remove_override(link: Link, tenant: str) -> None:
    _control(link, "tenant", tenant, {"overrides": None})


def set_task_rate(link: Link, task: str, rate: Rate | None, declared: Rate | None) -> None:
    _control(link, "task", task, {"rate": rate, "instead_of": str(declared)})


def set_limit(link: Link, name: str, group: str | None, allowance: Rate | int | None) -> None:
    fields: dict[str, Any] = dict.fromkeys(("rate", "cap", "name", "group"))
    if allowance is not None:
        fields |= {**stored_allowance(allowance), "name": name, "group": group and shorten(group)}
    _control(link, "limit", name, fields, group=group)
    if group is None:
        _review_gates(link, f"limit:{name}:")


def _review_gates(link: Link, start: str) -> None:
    for page in link.members("timers", 500):
        gates = [gate for gate in page if gate.startswith(start)]
        if gates:
            link.call("review", {"gates": gates})


def apply_policy(link: Link, version: str) -> None:
    """Looks again at every gate and tenant, after a deploy changed the policy in force."""
    _review_gates(link, "")
    for tenants in link.members("busiest", 25):
        link.call("review", {"tenants": tenants})
    # The empty id stands for the tasks that have no tenant.
    link.call("review", {"tenants": [""], "applied": version, "changed": True})


def select_tenant(link: Link, candidates: Sequence[tuple[str, str | bool]]) -> str | None:
    return link.call("select", candidates) or None
