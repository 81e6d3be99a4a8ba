"""Keeping the worker's lease, and checking its ledger against Redis."""

from __future__ import annotations

import logging
from collections.abc import Callable

from kombu.exceptions import OperationalError

from ..model.outcomes import Returned
from ..store import work
from ..store.connection import Store
from ..store.work import Registration, Renewal, Settlement
from ..tasks.abort import LEASE_LOST, REVOKED
from .attempts import Ledger
from .routine import Routine
from .watchdog import Watchdog

logger = logging.getLogger(__name__)


class Lease:
    """Renewed from a thread that outlives warm shutdown, and that neither a task nor the broker can hold up."""

    def __init__(
        self,
        store: Store,
        worker: Registration,
        ledger: Ledger,
        watchdog: Watchdog,
        seconds: float,
        on_renewal: Callable[[Renewal], None],
    ):
        """``store`` is for this thread alone, since under gevent a socket belongs to the thread that made it."""
        self._store, self._worker, self._ledger, self._watchdog = store, worker, ledger, watchdog
        self._seconds, self._on_renewal = seconds, on_renewal
        self._unknown: set[str] = set()
        self._reachable = True
        self.routine = Routine("The tenancy lease", self.keep)

    def keep(self) -> float:
        ledger = self._ledger
        running, known = ledger.running(), set(ledger.held)
        has_stalled = self._watchdog.has_stalled()
        try:
            attempts = [(attempt.grant.job, attempt.grant.ticket) for attempt in running]
            renewal = work.renew(self._store, self._worker, lease=self._seconds, running=attempts)
        except OperationalError as error:
            if self._reachable:
                logger.warning("Cannot renew the lease. Running tasks go on, and no new one starts. %s", error)
            self._reachable = False
            return min(self._seconds / 10, 0.5)
        self._reachable = True

        held = {ticket: revoked for ticket, _, revoked in renewal.held}
        # A task that Redis has merely forgotten goes on, since nobody else has it.
        lost = [attempt for attempt in running if attempt.grant.ticket in renewal.lost and not attempt.settlement]
        if any(attempt.abort_reason != LEASE_LOST for attempt in lost):
            logger.warning("The lease ran out, so %d running tasks are no longer this worker's.", len(lost))
        ledger.abort([attempt.grant.ticket for attempt in lost], LEASE_LOST)
        ledger.abort([attempt.grant.ticket for attempt in running if held.get(attempt.grant.ticket)], REVOKED)
        ledger.preempt(*renewal.preempted)
        self._return_strays(renewal, known)
        self._on_renewal(renewal)
        if has_stalled:
            self._watchdog.take_over({ticket: job for ticket, job, _ in renewal.held})
        return renewal.wait

    def _return_strays(self, renewal: Renewal, known: set[str]) -> None:
        """A failover can lose a settlement. Redis then counts as ours a task that we know nothing of."""
        ledger, awaited = self._ledger, f"{self._ledger.claim_serial}."
        unknown = {
            ticket: job
            for ticket, job, _ in renewal.held
            if ticket not in known and ticket not in ledger.held and not ticket.startswith(awaited)
        }
        for ticket in self._unknown.intersection(unknown):
            ledger.unsettled.append((Settlement(unknown[ticket], ticket, Returned()), None))
        self._unknown = set(unknown)
