"""The pool's slots: who has one, and how many the next call to Redis should fill."""

from __future__ import annotations

import time
from typing import Any

from celery.concurrency.thread import TaskPool as ThreadPool

from .. import private

#: In milliseconds. A task this short costs less than the call to Redis that fetches it.
TINY = 1
GATHER_SECONDS = 0.008


class Occupancy:
    """While tasks are tiny, a call waits a moment for half of the pool to be free."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._has_threads = isinstance(consumer.pool, ThreadPool)
        #: The requests that have a slot.
        self.busy: set[Any] = set()
        self._tiny: set[Any] = set()
        #: Until then, by the monotonic clock, tasks count as tiny.
        self.gather_until = 0.0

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

    def vacate(self, request: Any) -> None:
        self._tiny.discard(request)
        self.busy.discard(request)

    def portion(self, free: int) -> int:
        """How many of the free slots one claim from the Redis backlog should fill."""
        # Threads share one core, so they gain if Redis works on one half while the other half runs.
        return min(free, self._half) if self._has_threads and time.monotonic() < self.gather_until else free

    def is_gathering(self, free: int, starting: int) -> bool:
        """Whether a call should wait for tiny tasks to end. ``starting`` more are about to get their slots."""
        return bool(self._tiny or starting) and time.monotonic() < self.gather_until and free < self._half

    @property
    def _half(self) -> int:
        return (self.capacity + 1) // 2
