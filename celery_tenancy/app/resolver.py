"""Calling the user's tier resolver, so that neither it nor its caller can harm the other."""

from __future__ import annotations

import contextlib
import inspect
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from celery.exceptions import SoftTimeLimitExceeded

from ..compat import django_threads
from ..model.errors import ConfigurationError
from ..model.settings import Settings, tier_named
from ..model.text import brief
from .event_loop import Run, awaiting_loop, context_for_waiting, running_loop

logger = logging.getLogger(__name__)

#: The longest wait for an answer from another thread or a coroutine.
PATIENCE_SECONDS = 10
#: A batch gets one more thread at this interval while tenants are left, so a quick resolver needs few connections.
MOST_AT_ONCE, THREAD_INTERVAL = 16, 0.005
#: Counting those that hang.
MOST_THREADS = 64
LOG_INTERVAL = 10


class Answer(NamedTuple):
    tier: str
    #: By the monotonic clock.
    asked_at: float


class Breaker:
    """Keeps a resolver that fails slowly from taking more than a tenth of its callers' time."""

    SLOW_SECONDS, STREAK, LONGEST_REST = 0.02, 3, 60

    def __init__(self) -> None:
        self._streak: deque[str] = deque(maxlen=self.STREAK)
        self._until = 0.0

    def succeeded(self) -> None:
        self._streak.clear()

    def failed(self, tenant: str, seconds: float) -> None:
        if seconds >= self.SLOW_SECONDS:
            self._streak.append(tenant)
            self._until = time.monotonic() + min(9 * seconds, self.LONGEST_REST)

    def rest(self, tenant: str | None = None) -> float:
        """The seconds until it may be asked. Failures for one or two tenants hold back only those."""
        streak = list(self._streak)
        applies = len(streak) == self.STREAK and (tenant in streak or len(set(streak)) == self.STREAK)
        return max(self._until - time.monotonic(), 0) if applies else 0


class Resolver:
    def __init__(self, function: Callable[[str], object], settings: Settings, clock: Callable[[], float]) -> None:
        """``clock`` dates the answers. Waits are by the real one."""
        self._function, self._settings, self._clock = function, settings, clock
        self.breaker = Breaker()
        self._threads: list[threading.Thread] = []
        self._logged_at: dict[type, float] = {}

    def ask(self, tenant: str) -> Answer:
        """Raises whatever went wrong."""
        if not running_loop():
            return self._ask_here(tenant)
        # Django refuses queries on a loop's thread, and a coroutine cannot run on a loop that is waiting for it.
        outcome = self._on_threads(self._ask_here, [tenant])[tenant]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def try_to_ask(self, tenant: str) -> Answer | None:
        """Logs a failure, and raises only what is the caller's to know: a lost transaction, or its time limit."""
        if self.breaker.rest(tenant):
            return None
        transactions, started = django_threads.Transactions(), time.monotonic()
        try:
            answer = self.ask(tenant)
        except Exception as error:
            if transactions.lost or isinstance(error, SoftTimeLimitExceeded):
                raise
            self._failed(tenant, error, time.monotonic() - started)
            return None
        self.breaker.succeeded()
        return answer

    def try_to_ask_all(self, tenants: Collection[str], in_parallel: bool) -> dict[str, Answer]:
        """Those whose question failed are left out."""
        ask = self.try_to_ask
        outcomes = self._on_threads(ask, tenants) if in_parallel else {tenant: ask(tenant) for tenant in tenants}
        for tenant, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                self._failed(tenant, outcome, PATIENCE_SECONDS)
        return {tenant: outcome for tenant, outcome in outcomes.items() if isinstance(outcome, Answer)}

    def _failed(self, tenant: str, error: Exception, seconds: float) -> None:
        self.breaker.failed(tenant, seconds)
        if time.monotonic() - self._logged_at.get(type(error), -math.inf) >= LOG_INTERVAL:
            self._logged_at[type(error)] = time.monotonic()
            logger.error("tenancy_tier_resolver failed for tenant %r, which keeps its tier.", tenant, exc_info=error)

    def _ask_here(self, tenant: str) -> Answer:
        asked_at = self._clock()
        try:
            given = self._call(tenant)
        except Exception as error:
            if isinstance(error, SoftTimeLimitExceeded) or not django_threads.close_broken_connections():
                raise
            given = self._call(tenant)
        tier = self._settings.default_tier if given is None else tier_named(self._settings, given)
        if tier is None:
            raise ConfigurationError(f"tenancy_tier_resolver gave the unknown tier {brief(given)} for {tenant!r}.")
        return Answer(tier, asked_at)

    def _call(self, tenant: str) -> object:
        with django_threads.Transactions().protected():
            given = self._function(tenant)
            if not inspect.isawaitable(given):
                return given
            run = Run(given, awaiting_loop())
            if not run.wait(PATIENCE_SECONDS):
                run.kill(_timeout())
                raise _timeout()
            return run.result()

    def _on_threads(self, ask: Callable[[str], object], tenants: Collection[str]) -> dict[str, Any]:
        """Each tenant's result or error. The threads end with the batch, and their database connections with them."""
        waiting = deque(tenants)
        outcomes: dict[str, Any] = {}
        finished: queue.SimpleQueue[tuple[str, object]] = queue.SimpleQueue()

        def work() -> None:
            with contextlib.suppress(IndexError):
                while True:
                    tenant = waiting.popleft()
                    try:
                        finished.put((tenant, ask(tenant)))
                    except Exception as error:
                        finished.put((tenant, error))
            django_threads.close_connections()

        started, grow_at, give_up_at = 0, 0.0, time.monotonic() + PATIENCE_SECONDS
        while len(outcomes) < len(tenants) and (now := time.monotonic()) < give_up_at:
            may_grow = bool(waiting) and started < min(MOST_AT_ONCE, len(tenants))
            if may_grow and now >= grow_at:
                started, grow_at = started + self._start(work), now + THREAD_INTERVAL
            with contextlib.suppress(queue.Empty):
                outcomes.update([finished.get(timeout=(grow_at if may_grow else give_up_at) - now)])
                give_up_at = time.monotonic() + PATIENCE_SECONDS
        waiting.clear()
        return {tenant: outcomes[tenant] if tenant in outcomes else _timeout() for tenant in tenants}

    def _start(self, work: Callable[[], None]) -> bool:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= MOST_THREADS:
            return False
        thread = threading.Thread(target=context_for_waiting().run, args=(work,), name="tenancy-resolver", daemon=True)
        thread.start()
        self._threads.append(thread)
        return True


def _timeout() -> TimeoutError:
    return TimeoutError(f"tenancy_tier_resolver gave no answer in {PATIENCE_SECONDS} seconds.")
