"""Counting how long tasks wait and run. The worker adds up, so that Redis does no work for each task."""

from __future__ import annotations

import bisect
from collections import Counter

from ..model.history import BUCKETS
from ..model.outcomes import Failed
from ..store.connection import Store
from ..store.history import add_timings, timing_field
from .attempts import Ledger
from .routine import Routine

EVERY_SECONDS = 2
_MILLISECONDS = [bound * 1000 for bound in BUCKETS]


class TimingReporter:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store, self._worker, self._events = store, ledger.worker, ledger.events
        self._is_gathering = False
        self.routine = Routine("The report of timings", self._work)
        ledger.on_first_event = self.routine.poke
        self._serial = 0
        self._unsent: dict[str, int] = {}

    def _add_up(self) -> dict[str, int]:
        amounts: Counter[tuple[str, int | str, str, str]] = Counter()
        for _ in range(len(self._events)):
            grant, settlement = self._events.popleft()
            tier, queue = grant.tier, grant.queue
            if settlement is None:
                amounts["starts", "", tier, queue] += 1
                measured = [("worker_wait", grant.worker_wait), ("limit_wait", grant.limit_wait)]
            else:
                amounts["failures", "", tier, queue] += isinstance(settlement.outcome, Failed)
                measured = [("run", settlement.runtime)] if settlement.runtime else []
            for measure, milliseconds in measured:
                amounts[measure, bisect.bisect_left(_MILLISECONDS, milliseconds), tier, queue] += 1
                amounts[measure, "total", tier, queue] += round(milliseconds * 1000)
        return {timing_field(*field): amount for field, amount in amounts.items() if amount}

    def _work(self) -> float | None:
        if self._is_gathering:
            self.report()
        self._is_gathering = bool(self._events)
        return EVERY_SECONDS if self._is_gathering else None

    def report(self) -> None:
        """What a failed call carried goes first, and unchanged, so that Redis can tell a resend."""
        self._send()
        self._serial, self._unsent = self._serial + 1, self._add_up()
        self._send()

    def _send(self) -> None:
        if self._unsent:
            add_timings(self._store, worker=self._worker, serial=self._serial, amounts=self._unsent)
            self._unsent = {}
