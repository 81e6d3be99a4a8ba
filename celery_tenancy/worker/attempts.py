"""The attempts that a worker holds, from their grant until Redis has their outcome."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from billiard.einfo import ExceptionInfo
from billiard.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery.utils.functional import noop
from celery.worker import state

from ..compat import private
from ..model.outcomes import Cancelled, Completed, Died, Failed, Outcome, Returned, Unstarted
from ..store.work import Grant, Settlement
from ..tasks import abort_channel
from ..tasks.abort import PREEMPTED, REVOKED
from ..tasks.attempt import Report, exception_of
from .occupancy import Queued

logger = logging.getLogger(__name__)

PAGE = 64

#: Settlements, each with what to do once Redis has it.
Page = list[tuple[Settlement, Callable[[], None] | None]]


class LastReport(NamedTuple):
    """From a child that has outgrown ``worker_max_memory_per_child``."""

    report: Report


class Ledger:
    """Any thread may use it: each of its steps is one operation on a dict or a deque."""

    def __init__(self, worker: str, pool: Any, on_end: Callable[[Any], None]) -> None:
        self.worker, self._pool, self.on_end = worker, pool, on_end
        #: Takes the pid of a child that is about to exit.
        self.on_last_report: Callable[[int], None] = noop
        self.channel = abort_channel.new_channel()
        #: By ticket. None stands for a ticket that has been granted or asked for, but is not running.
        self.held: dict[str, AttemptHandle | None] = {}
        self.unsettled: deque[tuple[Settlement, Callable[[], None] | None]] = deque()
        #: Each attempt as it starts, and again with its settlement as it ends, until its timings are counted.
        self.events: deque[tuple[Grant, Settlement | None]] = deque()
        self.on_first_event: Callable[[], None] = noop
        #: Some outcome should not wait for the next claim of short tasks.
        self.is_urgent = False
        #: It moves on only after a reply, so that a claim whose reply was lost is asked for again.
        self.claim_serial = 1
        #: Tickets that went back to Redis while the loop had stalled, and so must not start.
        self._given_back: set[str] = set()

    def running(self) -> list[AttemptHandle]:
        return [attempt for attempt in list(self.held.values()) if attempt and not attempt.is_over]

    def abort(self, tickets: Sequence[str], reason: str) -> None:
        """Safe in a signal handler too."""
        for attempt in filter(None, map(self.held.get, tickets)):
            attempt.abort_reason = reason
        if tickets:
            pids = [os.getpid(), *private.child_pids(self._pool)]
            abort_channel.post(self.channel, pids, reason, [f"{self.worker}/{ticket}" for ticket in tickets])

    def preempt(self, *tickets: str) -> None:
        attempts = filter(None, map(self.held.get, tickets))
        self.abort([attempt.grant.ticket for attempt in attempts if not attempt.abort_reason], PREEMPTED)

    def note(self, grant: Grant, settlement: Settlement | None = None) -> None:
        is_first = not self.events
        self.events.append((grant, settlement))
        if is_first:
            self.on_first_event()

    def census(self) -> abort_channel.Census:
        return abort_channel.take_census(self.channel, private.child_pids(self._pool))

    def give_back(self, ticket: str) -> bool:
        """False if its attempt was made first. Each side writes before it reads, so one of them sees the other."""
        self._given_back.add(ticket)
        return self.held.get(ticket) is None

    def may_start(self, attempt: AttemptHandle) -> bool:
        return attempt.grant.ticket not in self._given_back

    def settle(
        self, grant: Grant, outcome: Outcome, runtime: float | None = None, then: Callable[[], None] | None = None
    ) -> None:
        self.unsettled.append((Settlement(grant.job, grant.ticket, outcome, runtime), then))
        self.is_urgent = True

    def next_page(self) -> Page:
        page: Page = []
        self.is_urgent = False
        with contextlib.suppress(IndexError):
            while self.unsettled and len(page) < PAGE:
                page.append(self.unsettled.popleft())
            self.is_urgent |= len(page) == PAGE and bool(self.unsettled)
        return page

    @property
    def has_unstarted(self) -> bool:
        """Until Redis has those back, it would grant the tasks behind them."""
        return any(type(settlement.outcome) is Unstarted for settlement, _ in self.unsettled.copy())

    @contextlib.contextmanager
    def settling(self, page: Page) -> Iterator[None]:
        """Goes around the script call that carries the page, and takes the page back if the call fails."""
        try:
            yield
        except BaseException:
            self.unsettled.extendleft(reversed(page))
            raise
        self._close(page)

    def write_off(self) -> None:
        """Goes on as if Redis had the outcomes that it could not be told."""
        while page := self.next_page():
            self._close(page)

    def _close(self, page: Page) -> None:
        for settlement, then in page:
            if attempt := self.held.pop(settlement.ticket, None):
                # Else the two would be left to the garbage collector.
                attempt.request.tenancy_attempt = None
            self._given_back.discard(settlement.ticket)
            if then:
                then()


class AttemptHandle:
    """An attempt, as the worker's main process sees it. Its ``on_`` methods are the pool's callbacks."""

    is_ahead = False
    queued: Queued | None = None

    def __init__(
        self, ledger: Ledger, grant: Grant, request: Any, estimate: float, charge: Callable[[Settlement], None]
    ):
        """``charge`` hears how it ended."""
        self.ledger, self.grant, self.request, self.estimate, self._charge = ledger, grant, request, estimate, charge
        self._started = time.monotonic()
        self.has_started = self.is_over = False
        #: Set as soon as the outcome is known, which may be before Celery has done its bookkeeping.
        self.settlement: Settlement | None = None
        self.abort_reason: str | None = None
        self.termination: Cancelled | None = None
        request.tenancy_attempt = ledger.held[grant.ticket] = self
        ledger.note(grant)

    def decide(self, outcome: Outcome, seconds: float | None = None) -> Settlement:
        occupied = time.monotonic() - self._started
        if seconds is None and self.has_started:
            seconds = occupied
        if self.queued:
            occupied *= self.queued.part_of_slot
        # Only an attempt with a runtime counts as a run, and a coarse clock may have measured none.
        runtime = None if seconds is None else max(seconds * 1000, 0.001)
        settlement = self.settlement = Settlement(self.grant.job, self.grant.ticket, outcome, runtime, occupied * 1000)
        return settlement

    def end(self, outcome: Outcome, seconds: float | None = None) -> None:
        if not self.is_over:
            self.is_over = True
            settlement = self.decide(outcome, seconds)
            self.ledger.unsettled.append((settlement, self.after_settling(outcome)))
            if not (self.is_ahead and type(outcome) is Completed):
                self.ledger.is_urgent = True
            self._charge(settlement)
            self.ledger.note(self.grant, settlement)
            self.ledger.on_end(self.request)

    def after_settling(self, outcome: Outcome) -> Callable[[], None] | None:
        return None

    def stop(self, outcome: Outcome, seconds: float | None = None) -> None:
        """Ends it without Celery's bookkeeping of a result."""
        state.task_ready(self.request)
        self.end(outcome, seconds)

    def cut_short(self) -> None:
        """The worker killed it. That spends a delivery unless it had not started, or was revoked."""
        if self.termination or self.abort_reason == REVOKED:
            self.stop(self.termination or Cancelled())
        elif self.settlement:
            self.stop(self.settlement.outcome)
        else:
            self.stop(Died() if self.request.time_start else Returned())

    def on_accepted(self, pid: int, at: float) -> None:
        self.request.on_accepted(pid, at)
        self.has_started = True
        if self.abort_reason:
            # The child may not have existed when the abort was first posted.
            self.ledger.abort([self.grant.ticket], self.abort_reason)

    def on_report(self, report: Any) -> None:
        if isinstance(report, LastReport):
            self.ledger.on_last_report(self.request.worker_pid)
            report = report.report
        if isinstance(report, ExceptionInfo):
            self.on_error(report)
        elif not isinstance(report, Report):
            # gevent killed the greenlet.
            self.cut_short()
        elif report.traced is None:
            self.stop((isinstance(report.outcome, Cancelled) and self.termination) or report.outcome, report.seconds)
        else:
            if self.request.eventer:
                # Sending its event may hang on the broker.
                self.decide(report.outcome, report.seconds)
            try:
                self.request.on_success(report.traced)
            finally:
                self.end(report.outcome, report.seconds)

    def on_death(self, info: Any) -> None:
        logger.error("The process that ran %s[%s] died: %r", self.request.name, self.request.id, info.exception)
        self.stop(Died())

    def on_error(self, info: Any) -> None:
        error = exception_of(info)
        if self.is_over:
            return
        if self.termination or isinstance(error, Terminated) or private.was_cancelled(self.request):
            self.cut_short()
        elif isinstance(error, (WorkerLostError, SystemExit, KeyboardInterrupt, MemoryError)):
            self.on_death(info)
        else:
            try:
                self.request.on_failure(info)
            finally:
                # After a hard time limit the child lives until on_timeout has been called.
                if not isinstance(error, TimeLimitExceeded):
                    self.end(Failed.of(error, info.traceback))

    def on_timeout(self, soft: bool, timeout: float) -> None:
        try:
            self.request.on_timeout(soft, timeout)
        finally:
            if not soft:
                self.end(Failed.of(TimeLimitExceeded(timeout)))
