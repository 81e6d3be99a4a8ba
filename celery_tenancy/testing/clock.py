"""One clock for Redis and for the worker's modules."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..store import clock, reports
from ..store.connection import Store

#: Elsewhere the package waits for real things, such as a connection, and keeps the real clock.
WORKER = ("celery_tenancy.worker.", "celery_tenancy.bootstep.")
#: These pass the ages of tiers between them, so they have to read one clock.
WORKER_AND_SENDER = (*WORKER, "celery_tenancy.app.tiers", "celery_tenancy.store.tiers", "celery_tenancy.store.backlog")


class Clock:
    """It stands in for the ``time`` module, too, of which only ``monotonic`` differs."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: In whole milliseconds since the epoch.
        self.now = self._origin = reports.now(store)

    def read(self) -> None:
        """Catches up with a store whose clock runs, or was moved by somebody else."""
        self.now = reports.now(self._store)

    def move_to(self, moment: int) -> None:
        if moment > self.now:
            clock.advance(self._store, (moment - self.now) / 1000)
            self.now = moment

    def monotonic(self) -> float:
        return (self.now - self._origin) / 1000 + 1

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)

    @contextmanager
    def in_force(self, followers: tuple[str, ...] = WORKER) -> Iterator[None]:
        """``followers`` are the beginnings of the names of the modules that read this clock meanwhile."""
        modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith(followers)]
        replaced = [(names, names["time"]) for names in modules if isinstance(names.get("time"), (type(time), Clock))]
        for names, _ in replaced:
            names["time"] = self
        try:
            yield
        finally:
            for names, original in replaced:
                names["time"] = original
