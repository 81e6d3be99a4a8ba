"""The tasks that have the pool's slots, and those that wait in the worker for one."""

from __future__ import annotations

import bisect
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, zip_longest
from queue import SimpleQueue
from typing import Any, NamedTuple

from celery.concurrency.thread import TaskPool as ThreadPool
from celery.utils.functional import noop

from ..app.extension import extension_of
from ..compat import private
from ..model.outcomes import Outcome, Postponed, Unstarted

#: In milliseconds. A task this short costs less than the call to Redis that fetches it.
TINY = 1
GATHER_SECONDS = 0.008
#: A claim that has found no slot after this long goes back. ``lib/ahead.lua`` allows for it in rate limits.
LATEST_SECONDS = 0.05
#: The worker claims as many ahead as it has finished in this time, plus a round trip of at most as long.
#: Its waits for Redis do not count.
PACE_SECONDS = 0.015
MOST = 64


class Early(NamedTuple):
    """A task that was claimed ahead."""

    tenant: str
    #: How many slots its tenant may have. Any of its tasks may turn out long, and keep its slot.
    width: int
    #: By the monotonic clock.
    late_at: float
    #: It may take a ``Queued``.
    start: Callable[..., None]
    give_back: Callable[[], None]


class Queued(NamedTuple):
    """The terms on which a task that was claimed ahead waits in a thread pool's own queue."""

    #: It has an item for each slot that the tenant may still take.
    seats: SimpleQueue[None]
    late_at: float
    #: It shares the free slots with the others that wait there.
    part_of_slot: float
    #: If it is late, those behind it must not start before it.
    give_all_back: Callable[[], None]


class Occupancy:
    """While tasks are tiny, a call waits a moment for half of the pool to be free."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self.has_threads = isinstance(consumer.pool, ThreadPool)
        #: The requests that have a slot, and the tenants of those that are ours.
        self.busy: dict[Any, str | None] = {}
        self._tiny: set[Any] = set()
        #: Until then, by the monotonic clock, tasks count as tiny.
        self.gather_until = 0.0
        self._suspect: Any = None
        self._apart_until = 0.0

    @property
    def capacity(self) -> int:
        autoscaler = getattr(self._consumer.controller, "autoscaler", None)
        return int(autoscaler.max_concurrency) if autoscaler else private.pool_size(self._consumer.pool)

    def occupy(self, request: Any, tenant: str | None = None, estimate: float = TINY) -> None:
        self.busy[request] = tenant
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
        self.busy.pop(request, None)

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
        self.claims: deque[Early] = deque()
        #: When the latest tasks ended, by the monotonic clock less the time ``_waited`` for Redis.
        self._ends: deque[float] = deque(maxlen=MOST)
        self._waited = self._ended_at = self._asked_at = self._round_trip = self._not_before = 0.0
        self._has_given_back = False
        self.on_unstarted: Callable[[], None] = noop
        self._half = 0
        #: What gives back each of those in a thread pool's own queue.
        self.queued: deque[Callable[[], None]] = deque()
        self._queued_late_at = math.inf

    @property
    def room(self) -> int:
        """How many more to claim."""
        now = time.monotonic()
        if now < self._not_before or not self.is_enabled:
            return 0
        ends = list(self._ends)
        pace = len(ends) - bisect.bisect(ends, now - self._waited - PACE_SECONDS - self._round_trip)
        # One or two tasks are no flood.
        return max(pace - len(self.claims), 0) if pace > 2 else 0

    def note_end(self, outcome: Outcome) -> None:
        if type(outcome) is Unstarted:
            self.pause()
            self.on_unstarted()
            return
        self._ended_at = time.monotonic()
        self._ends.append(self._ended_at - self._waited)
        if type(outcome) is Postponed:
            # What it waits for may hold the others back too.
            self.give_back()

    def note_call(self) -> None:
        self._asked_at, self._has_given_back = time.monotonic(), False

    @property
    def is_far(self) -> bool:
        return self._round_trip == PACE_SECONDS

    @property
    def runs_low(self) -> bool:
        return len(self.claims) <= self._half

    @property
    def late_at(self) -> float:
        try:
            return self._queued_late_at if self.queued else self.claims[0].late_at
        except IndexError:
            return math.inf

    def receive(self, turns: Iterable[list[Early]]) -> None:
        """For each reply that grants any task. Tenants take turns, so that each has some to start within its width."""
        now = time.monotonic()
        # Far from Redis, a flood would otherwise look like a trickle.
        self._waited += now - max(self._asked_at, self._ended_at)
        self._round_trip = min(now - self._asked_at, PACE_SECONDS)
        self.claims.extend(filter(None, chain.from_iterable(zip_longest(*turns))))
        self._half = len(self.claims) // 2
        if self._has_given_back:
            # These were on their way meanwhile, and would overtake the earlier ones.
            self.give_back()

    def pause(self) -> None:
        """Other work has come, which needs real slots and must not wait for them."""
        self._not_before = time.monotonic() + LATEST_SECONDS

    def first(self, running: list[str | None]) -> Early | None:
        """The next that may start beside the tasks of these tenants."""
        full = set()
        for early in self.claims.copy():
            if early.tenant not in full:
                if running.count(early.tenant) < early.width:
                    return early
                full.add(early.tenant)
        return None

    def take(self, running: list[str | None]) -> Early | None:
        if time.monotonic() >= self.late_at:
            self.give_back()
        elif early := self.first(running):
            with contextlib.suppress(ValueError):
                self.claims.remove(early)
                return early
        return None

    def take_all(self, running: list[str | None], free: int) -> list[Callable[[], None]]:
        """What puts each of them in a thread pool's queue."""
        self._queued_late_at, part_of_slot = self.late_at, min(free / (len(self.claims) or 1), 1)
        terms: dict[str, Queued] = {}
        starts: list[Callable[[], None]] = []
        with contextlib.suppress(IndexError):
            while early := self.claims.popleft():
                if early.tenant not in terms:
                    terms[early.tenant] = Queued(SimpleQueue(), self._queued_late_at, part_of_slot, self.give_back)
                    for _ in range(early.width - running.count(early.tenant)):
                        terms[early.tenant].seats.put(None)
                starts.append(partial(early.start, terms[early.tenant]))
        return starts

    def give_back(self) -> None:
        """The last go first, so that none that starts meanwhile overtakes one that has gone back."""
        self._has_given_back = True
        with contextlib.suppress(IndexError):
            while True:
                self.claims.pop().give_back()
                self.note_end(Unstarted())
        with contextlib.suppress(IndexError):
            while True:
                self.queued.pop()()
