"""The resolver's answers, as the fleet shares them. Times are by the caller's ``time.monotonic``."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from .connection import Store, pages


def record_tiers(store: Store, answers: Mapping[str, tuple[str, float]]) -> None:
    """Takes each tenant's tier and when it was asked for. It reaches waiting tasks, unless Redis has a newer one."""
    for page in pages(list(answers)):
        now = time.monotonic()
        store.call("manage/tiers", [(each, answers[each][0], int((now - answers[each][1]) * 1000)) for each in page])


def known_tiers(store: Store, tenants: Sequence[str]) -> dict[str, tuple[str, float]]:
    rows = [row for page in pages(tenants) for row in store.call("worker/known_tiers", page)]
    return {tenant: (tier, time.monotonic() - age / 1000) for tenant, tier, age in rows}


def lend_stale_tenants(store: Store, *, older_than: float) -> tuple[list[str], float]:
    """Some tenants with work that nobody has asked about lately, and the seconds until there may be more."""
    tenants, wait = store.call("worker/stale_tiers", (round(older_than * 1000),))
    return tenants, wait / 1000
