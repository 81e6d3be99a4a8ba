"""Counting how long tasks wait and run. The worker adds up, so that Redis does no work for each task."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from functools import partial
from typing import Any

from ..model.history import BUCKETS
from ..model.outcomes import Failed
from ..store.connection import Store
from ..store.history import add_timings, timing_field
from ..store.work import Grant, Settlement
from .attempts import Ledger
from .routine import Routine

EVERY_SECONDS = 2
_MILLISECONDS = [bound * 1000 for bound in BUCKETS]


def _histogram(measure: str, milliseconds: list[float], tier: str, queue: str) -> dict[str, int]:
    counts: dict[Any, int] = Counter(map(partial(bisect.bisect_left, _MILLISECONDS), milliseconds))
    counts["total"] = round(sum(milliseconds) * 1000)
    return {timing_field(measure, bucket, tier, queue): count for bucket, count in counts.items()}


class TimingReporter:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store, self._worker, self._events = store, ledger.worker, ledger.events
        self._is_gathering = False
        self.routine = Routine("The report of timings", self._work)
        ledger.on_first_event = self.routine.poke
        self._serial = 0
        self._unsent: dict[str, int] = {}

    def _add_up(self) -> dict[str, int]:
        starts: defaultdict[tuple[str, str], list[Grant]] = defaultdict(list)
        ends: defaultdict[tuple[str, str], list[Settlement]] = defaultdict(list)
        for _ in range(len(self._events)):
            grant, settlement = self._events.popleft()
            if settlement is None:
                starts[grant.tier, grant.queue].append(grant)
            else:
                ends[grant.tier, grant.queue].append(settlement)
        amounts: dict[str, int] = {}
        for where, grants in starts.items():
            amounts[timing_field("starts", "", *where)] = len(grants)
            amounts |= _histogram("worker_wait", [grant.worker_wait for grant in grants], *where)
            amounts |= _histogram("limit_wait", [grant.limit_wait for grant in grants], *where)
        for where, settlements in ends.items():
            amounts[timing_field("failures", "", *where)] = [type(each.outcome) for each in settlements].count(Failed)
            amounts |= _histogram("run", [each.runtime for each in settlements if each.runtime], *where)
        return {field: amount for field, amount in amounts.items() if amount}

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
