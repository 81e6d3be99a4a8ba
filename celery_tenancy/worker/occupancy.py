"""The tasks that have the pool's slots, and those that wait in the worker for one."""

from __future__ import annotations

import bisect
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from celery.concurrency.thread import TaskPool as ThreadPool

from ..app.extension import extension_of
from ..compat import private

#: In milliseconds. A task this short costs less than the call to Redis that fetches it.
TINY = 1
GATHER_SECONDS = 0.008
#: A claim that has found no slot after this long goes back. ``lib/ahead.lua`` allows for it in rate limits.
LATEST_SECONDS = 0.05
#: The worker claims as many ahead as it has finished in this time.
PACE_SECONDS = 0.015
MOST = 64

Action = Callable[[], None]


class Occupancy:
    """While tasks are tiny, a call waits a moment for half of the pool to be free."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self.has_threads = isinstance(consumer.pool, ThreadPool)
        #: The requests that have a slot.
        self.busy: set[Any] = set()
        self._tiny: set[Any] = set()
        #: Until then, by the monotonic clock, tasks count as tiny.
        self.gather_until = 0.0
        self._suspect: Any = None
        self._apart_until = 0.0

    @property
    def capacity(self) -> int:
        autoscaler = getattr(self._consumer.controller, "autoscaler", None)
        return int(autoscaler.max_concurrency) if autoscaler else private.pool_size(self._consumer.pool)

    def occupy(self, request: Any, estimate: float = TINY) -> None:
        self.busy.add(request)
        if estimate < TINY:
            now = time.monotonic()
            if now >= self.gather_until:
                # These were not tiny after all.
                self._tiny.clear()
            self._tiny.add(request)
            self.gather_until = now + GATHER_SECONDS

    def isolate(self, request: Any) -> None:
        """Keeps ordinary tasks away from a suspect of a worker's death, for as long as Redis keeps ours away."""
        self._suspect, self._apart_until = request, time.monotonic() + extension_of(self._consumer.app).settings.lease

    @property
    def has_suspect(self) -> bool:
        return self._suspect in self.busy and time.monotonic() < self._apart_until

    def vacate(self, request: Any) -> None:
        self._tiny.discard(request)
        self.busy.discard(request)

    def portion(self, free: int) -> int:
        """How many of the free slots one claim from the Redis backlog should fill."""
        # Threads share one core, so they gain if Redis works on one half while the other half runs.
        return min(free, self._half) if self.has_threads and time.monotonic() < self.gather_until else free

    def is_gathering(self, free: int, starting: int, *, has_ahead: bool) -> bool:
        """Whether the loop should wait for tiny tasks to end. ``starting`` more are about to get their slots."""
        if not (self._tiny or starting) or time.monotonic() >= self.gather_until:
            return False
        # With the next tasks at hand, there is no call for the threads to overlap with.
        return bool(self._tiny) if has_ahead else free < self._half

    @property
    def _half(self) -> int:
        return (self.capacity + 1) // 2


class Ahead:
    """Short tasks that are claimed before there are slots for them, so that many share one call to Redis.

    The loop starts them. Any thread may give them back, since each leaves its deque only once.
    """

    is_enabled = True

    def __init__(self) -> None:
        #: For each: when it is late, what starts it, and what gives it back.
        self.claims: deque[tuple[float, Action, Action]] = deque()
        #: When the latest tasks ended, by the monotonic clock.
        self.ends: deque[float] = deque(maxlen=MOST)
        self._not_before = 0.0
        self._half = 0
        #: What gives back each of those in a thread pool's own queue, and how many slots they share.
        self._queued: deque[Action] = deque()
        self._queued_late_at, self._slots = math.inf, 0

    @property
    def room(self) -> int:
        """How many more to claim."""
        now = time.monotonic()
        if now < self._not_before or not self.is_enabled:
            return 0
        ends = list(self.ends)
        pace = len(ends) - bisect.bisect(ends, now - PACE_SECONDS)
        # One or two tasks are no flood.
        return max(pace - len(self.claims), 0) if pace > 2 else 0

    @property
    def runs_low(self) -> bool:
        return len(self.claims) <= self._half

    @property
    def late_at(self) -> float:
        try:
            return self._queued_late_at if self._queued else self.claims[0][0]
        except IndexError:
            return math.inf

    def add(self, claims: Iterable[tuple[Action, Action]]) -> None:
        late_at = time.monotonic() + LATEST_SECONDS
        self.claims.extend([(late_at, start, give_back) for start, give_back in claims])
        self._half = len(self.claims) // 2

    def pause(self) -> None:
        """Other work has come, which needs real slots and must not wait for them."""
        self._not_before = time.monotonic() + LATEST_SECONDS

    def take(self) -> Action | None:
        """What starts the next one, unless that is late."""
        try:
            late_at, start, give_back = self.claims.popleft()
        except IndexError:
            return None
        if time.monotonic() < late_at:
            return start
        give_back()
        self.give_back()
        return None

    def begin_queue(self, slots: int) -> None:
        """A thread pool has this many free slots, and so nothing in its queue."""
        self._queued.clear()
        self._queued_late_at, self._slots = self.late_at, slots

    def note_queued(self, give_back: Action) -> float:
        """Returns the part of a slot that this task has until it ends."""
        self._queued.append(give_back)
        return self._slots / (self._slots + len(self._queued))

    def give_back(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._queued.pop()()
        with contextlib.suppress(IndexError):
            while True:
                self.claims.popleft()[2]()
                self.pause()
