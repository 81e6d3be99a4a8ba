"""Filling the pool's free slots, in turn with our tasks and ordinary ones."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.concurrency.solo import TaskPool as SoloPool
from celery.exceptions import TaskRevokedError

from .. import private
from .chores import Chore
from .flight import Flight


class Source(Protocol):
    """Where our tasks come from."""

    def has_work(self) -> bool: ...

    def fill(self, free: int) -> int:
        """Starts up to ``free`` tasks, and returns how many."""

    def due_at(self, free: int) -> float:
        """When, by the monotonic clock, ``fill`` next has something to do."""

    def flush(self) -> None:
        """Reports finished tasks while ``fill`` cannot be called."""


class Dispatcher:
    """Nothing is handed to the pool without a free slot, so no task waits behind another inside the worker."""

    def __init__(self, consumer: Any) -> None:
        self._consumer, self._pool = consumer, consumer.pool
        self.runs_inline = isinstance(self._pool, SoloPool)
        self.has_children = isinstance(self._pool, PreforkPool)
        self.sources: list[Source] = []
        #: False while the consumer is not running, and from the start of a shutdown.
        self.active = False
        #: The requests that have a slot.
        self.busy: set[Any] = set()
        self._ordinary: deque[Any] = deque()
        self._calls: deque[Callable[[], object]] = deque()
        self._odd_slot = 0
        self.pump = Chore("The tenancy dispatcher", self._pump)
        self.flight = Flight(None if self.runs_inline else consumer.hub, self.pump.run_on_hub)
        self.flusher = Chore("The tenancy flusher", self.flush)

    @property
    def capacity(self) -> int:
        autoscaler = getattr(self._consumer.controller, "autoscaler", None)
        return int(autoscaler.max_concurrency) if autoscaler else private.pool_size(self._pool)

    def wake(self) -> None:
        self.pump.poke()
        if not self.active or (self.runs_inline and self.busy):
            self.flusher.poke()

    def call_soon(self, call: Callable[[], object]) -> None:
        """For what must run where the broker's connection is used."""
        self._calls.append(call)
        self.pump.poke()

    def run_calls(self) -> None:
        while self._calls:
            self._calls.popleft()()

    def release(self, request: Any, *_: object) -> None:
        self.busy.discard(request)
        self.wake()

    def offer(self, request: Any) -> None:
        """Takes the place of Celery's ``on_task_request`` for ordinary tasks."""
        self._ordinary.append(request)
        self.pump.poke()

    def has_room_for_ordinary(self) -> bool:
        ordinary = sum(not hasattr(request, "tenancy_run") for request in list(self.busy))
        return not self._ordinary and ordinary < self.capacity

    def forget_ordinary(self) -> None:
        """The connection is gone, so the broker delivers these again."""
        self._ordinary.clear()

    def flush(self) -> None:
        for source in self.sources:
            source.flush()

    def _pump(self) -> float | None:
        self.run_calls()
        if time.monotonic() >= self.flight.due_at:
            self.flight.land()
        free = max(self.capacity - len(self.busy) - self.flight.slots, 0) if self.active else 0
        if self._ordinary and free:
            share = free
            if any(source.has_work() for source in self.sources):
                self._odd_slot ^= free % 2
                share = (free + self._odd_slot) // 2
            free -= self._start_ordinary(share)
        try:
            for source in self.sources:
                if not self.flight:
                    free = max(free - source.fill(free), 0)
        finally:
            free -= self._start_ordinary(free)
        due_at = self.flight.due_at if self.flight else min(source.due_at(free) for source in self.sources)
        return max(due_at - time.monotonic(), 0)

    def _start_ordinary(self, most: int) -> int:
        count = min(most, len(self._ordinary))
        for _ in range(count):
            request = self._ordinary.popleft()
            release = partial(self.release, request)
            for name in ("on_success", "on_failure", "on_timeout"):
                setattr(request, name, partial(_then, getattr(request, name), name == "on_timeout", release))
            self.busy.add(request)
            try:
                job = request.execute_using_pool(self._pool)
            except TaskRevokedError:
                job = None
            except BaseException:
                release()
                raise
            if job is None:
                release()
            else:
                private.when_job_exits(job, release)
        return count


def _then(
    callback: Callable[..., Any], is_timeout: bool, release: Callable[[], None], *args: Any, **kwargs: Any
) -> Any:
    try:
        return callback(*args, **kwargs)
    finally:
        # After a soft time limit the task still runs.
        if not (is_timeout and kwargs.get("soft", args and args[0])):
            release()
