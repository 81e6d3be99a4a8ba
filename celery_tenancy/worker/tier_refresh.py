"""Keeping the tiers of waiting tasks up to date, with no send."""

from __future__ import annotations

from ..app.tiers import Tiers
from ..store.connection import Store
from ..store.tiers import lend_stale_tenants, record_tiers
from .routine import Routine

#: The store looks for older answers six times in this span, so a new one is in within a minute.
REFRESH_SECONDS = 48.0


class TierRefresh:
    """It has a thread of its own, since the resolver may be slow, and none if there is no resolver."""

    def __init__(self, store: Store, tiers: Tiers) -> None:
        self._store, self._tiers = store, tiers
        self._routine: Routine | None = None

    def start(self) -> None:
        if self._tiers.has_resolver:
            self._routine = Routine("The refresh of tiers", self._refresh_page)
            self._routine.start_thread()

    def stop(self) -> None:
        if self._routine:
            self._routine.stop()

    def catch_up(self) -> None:
        """For a worker that is stepped by hand: all that is due, on this thread."""
        while self._tiers.has_resolver and not self._refresh_page(in_parallel=False):
            pass

    def _refresh_page(self, in_parallel: bool = True) -> float:
        if rest := self._tiers.rest:
            return rest
        tenants, pause = lend_stale_tenants(self._store, older_than=REFRESH_SECONDS)
        record_tiers(self._store, self._tiers.ask_all(tenants, in_parallel=in_parallel))
        return pause
