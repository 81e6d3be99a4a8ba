"""The real ``Node``, on a stand-in consumer and pool. It has no threads: its routines run when it is stepped."""

from __future__ import annotations

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import kombu
from celery.utils.functional import noop
from celery.worker import state

from ..app.extension import extension_of
from ..bootstep.node import Node
from ..model.outcomes import Returned
from ..worker.attempts import AttemptHandle
from ..worker.routine import Routine
from .clock import Clock

#: A worker that runs this many routines while no time passes and no task starts is spinning.
MOST_STEPS = 100_000


@dataclass(eq=False)
class Submission:
    """A task that the worker has handed to its pool."""

    attempt: AttemptHandle
    _call: Callable[[], Any]
    #: It orders the submissions of several workers.
    serial: int = field(default_factory=itertools.count().__next__)

    def accept(self) -> None:
        self.attempt.on_accepted(os.getpid(), 0)

    def execute(self) -> Any:
        """Runs it here, under Celery's tracer, and returns the pool's report."""
        self.accept()
        report = self._call()
        self.attempt.on_report(report)
        return report


class Pool:
    """Runs nothing by itself. Whoever drives the worker takes the submissions, and ends them."""

    is_green = False
    _pool = None

    def __init__(self, slots: int) -> None:
        self.num_processes = slots
        self.submissions: deque[Submission] = deque()

    def apply_async(self, target: Callable[..., Any], args: Any, callback: Any, **_: object) -> Submission:
        self.submissions.append(Submission(callback.__self__, lambda: target(*args)))
        return self.submissions[-1]


class _Consumer(SimpleNamespace):
    def __hash__(self) -> int:  # type: ignore[override]
        """Celery's signals hash their sender."""
        return id(self)


def _consumer(app: Any, hostname: str, queues: Iterable[str], pool: Pool) -> Any:
    declaration = extension_of(app).queues.declaration
    return _Consumer(
        app=app,
        hostname=hostname,
        pool=pool,
        hub=None,
        controller=None,
        event_dispatcher=None,
        disable_rate_limits=app.conf.worker_disable_rate_limits,
        prefetch_multiplier=app.conf.worker_prefetch_multiplier,
        connection=kombu.Connection("memory://"),
        connection_errors=(),
        channel_errors=(),
        task_consumer=SimpleNamespace(queues=[declaration(name) for name in queues]),
        create_task_handler=lambda: noop,
        on_decode_error=noop,
        on_task_message=(),
    )


class Worker:
    def __init__(self, app: Any, clock: Clock, hostname: str, queues: Iterable[str], slots: int, lease: float | None):
        """A ``lease`` takes the place of ``tenancy_lease``."""
        extension = extension_of(app)
        settings = extension.settings
        self._clock, self.pool = clock, Pool(slots)
        self.consumer = _consumer(app, hostname, queues, self.pool)
        extension.settings = replace(settings, lease=lease or settings.lease)
        try:
            node = self.node = Node(self.consumer)
        finally:
            extension.settings = settings
        # What is claimed ahead depends on how fast tasks run, and a test must not.
        node.dispatcher.ahead.is_enabled = False
        self.id = node.worker.id
        self.notices: deque[str] = deque()
        #: A frozen worker does nothing, and its notices wait for it.
        self.frozen = False
        # The pump comes last, as a real worker's other threads have begun before it claims.
        routines = sorted(node.routines, key=lambda routine: routine is node.dispatcher.pump)
        self._due: dict[Routine, float] = dict.fromkeys(routines, 0)

    @property
    def due_at(self) -> float:
        """When it next has something to do, unless it hears of something."""
        if self.frozen:
            return math.inf
        return 0 if self.notices or any(routine.poked for routine in self._due) else min(self._due.values())

    def step(self) -> bool:
        """Runs one routine that is due, and returns whether there was one."""
        now = self._clock.now
        while self.notices:
            kind, *subject = self.notices.popleft().split(" ", 1)
            self.node.notice_handlers[kind](*subject)
        routine = next((each for each, due in self._due.items() if each.poked or due <= now), None)
        if routine:
            pause = routine.step()
            self._due[routine] = math.inf if pause is None or pause == math.inf else now + math.ceil(pause * 1000)
        return routine is not None

    def work(self) -> None:
        """Does all that it can do at this moment."""
        for _ in range(MOST_STEPS):
            if not self.step():
                return
        raise RuntimeError(f"The worker {self.consumer.hostname} calls Redis again and again, and gets nowhere.")

    def shut_down(self) -> None:
        """A warm shutdown, which each running task heeds at once."""
        self.node.begin_shutdown()
        self.node.stop()
        for attempt in self.node.ledger.running():
            attempt.stop(Returned())
        self.node.close()

    def discard(self) -> None:
        """Frees what it holds in this process, and tells Redis nothing."""
        for attempt in self.node.ledger.running():
            state.task_ready(attempt.request)
        for routine in self._due:
            routine.close()
        self.consumer.connection.release()
