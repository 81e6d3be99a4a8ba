"""Keeps a worker whose loop has stalled from holding what it is not running.

The loop stalls in a call to a broker that has frozen, while Celery reconnects, and under a task on the solo pool.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping

from ..model.outcomes import Died, Returned
from ..store import work
from ..store.connection import Store
from ..store.work import Announcements, Registration, Settlement
from ..tasks.abort import LEASE_LOST
from ..tasks.abort_channel import Census
from .attempts import PAGE, AttemptHandle, Ledger
from .dispatcher import Dispatcher

logger = logging.getLogger(__name__)


class Watchdog:
    """The lease's thread owns it. It only tells Redis: the loop, once it is back, reports the same to no effect."""

    def __init__(
        self,
        store: Store,
        worker: Registration,
        ledger: Ledger,
        dispatcher: Dispatcher,
        patience: float,
        announce: Callable[[Announcements], None],
    ):
        self._store, self._worker, self._ledger, self._dispatcher = store, worker, ledger, dispatcher
        self._patience, self._announce = patience, announce
        self._rounds, self._moved_at, self._warned = -1, 0.0, False

    def has_stalled(self) -> bool:
        dispatcher = self._dispatcher
        if dispatcher.rounds != self._rounds:
            self._rounds, self._moved_at, self._warned = dispatcher.rounds, time.monotonic(), False
        dispatcher.pump.poke()
        return time.monotonic() - self._moved_at > self._patience

    def take_over(self, held: Mapping[str, str]) -> None:
        """``held`` has the job of each ticket that Redis counts as this worker's."""
        dispatcher = self._dispatcher
        if dispatcher.active and not dispatcher.runs_inline and not self._warned:
            self._warned = True
            logger.warning("The worker's loop has stalled. Other workers get all that this one is not running.")
        census = self._ledger.census() if dispatcher.has_children and held else None
        settlements = [found for ticket, job in held.items() if (found := self._settlement(job, ticket, census))]
        # Even with nothing to settle, the call passes this worker's wake-ups on to another.
        for start in range(0, len(settlements) or 1, PAGE):
            call = work.claim(
                self._store,
                worker=self._worker,
                serial=self._ledger.claim_serial,
                slots=0,
                settlements=settlements[start : start + PAGE],
            )
            self._announce(work.claimed(call, self._worker.id).announcements)

    def _settlement(self, job: str, ticket: str, census: Census | None) -> Settlement | None:
        """None if the task is running."""
        attempt = self._ledger.held.get(ticket)
        if attempt is None:
            return Settlement(job, ticket, Returned()) if self._ledger.give_back(ticket) else None
        if not attempt.settlement:
            self._examine(attempt, census)
        return attempt.settlement

    def _examine(self, attempt: AttemptHandle, census: Census | None) -> None:
        ticket, pid = attempt.grant.ticket, attempt.request.worker_pid
        if census is None:
            if attempt.has_started:
                return
        elif seen := census.attempts.get(ticket):
            if seen.outcome:
                attempt.decide(seen.outcome, seen.seconds)
            return
        elif pid in census.dead or (census.dead and not pid and not census.silent):
            attempt.decide(Died())
            return
        elif pid or census.silent:
            return
        # If it starts after all, it ends before its first line.
        self._ledger.abort([ticket], LEASE_LOST)
        attempt.decide(Returned())
