"""The fleet that a test drives."""

from __future__ import annotations

import heapq
import itertools
import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from celery import signals
from celery.exceptions import NotRegistered
from celery.utils.time import maybe_iso8601, maybe_make_aware
from celery.worker.request import Request
from celery.worker.strategy import hybrid_to_proto2  # type: ignore[attr-defined]

from ..app.extension import extension_of
from ..model.errors import ConfigurationError, TenancyError
from ..model.tenants import Tenant, carried_tenant
from ..model.text import LONGEST_DURATION, Duration, brief, seconds, whole_number
from ..store import clock
from ..surfaces.tenancy import Tenancy
from ..tasks.base import own_tasks
from .clock import WORKER_AND_SENDER
from .driver import Driver
from .isolation import isolated
from .server import throwaway_redis
from .worker import Worker

DAY = 86_400
#: A task that runs this often while no time passes would never stop.
MOST_REPEATS = 1000


@dataclass
class TaskRun:
    """One run of a task. A retry is another, with the same id."""

    id: str
    name: str
    tenant: str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    queue: str
    #: By the fleet's clock.
    started_at: datetime
    #: What it failed with. A retry or a ``RetryAfter`` is no failure.
    error: BaseException | None = None


class Fleet:
    """Takes over an app until it is closed. Its clock stands at ``start``, by default the last midnight UTC."""

    def __init__(self, app: Any, *, start: datetime | None = None) -> None:
        if start is not None and not (isinstance(start, datetime) and start.tzinfo):
            raise ConfigurationError(f"start must be a datetime with a time zone, not {brief(start)}.")
        self.app = app
        #: What the app has published to its broker, by when it is due.
        self._messages: list[tuple[int, int, str, Any]] = []
        self._serials = itertools.count()
        self._worker: Worker | None = None
        #: What the worker was started for.
        self._queues: set[str] = set()
        self._tasks: set[str] = set()
        self._errors: dict[str, BaseException] = {}
        self._running = False
        with ExitStack() as stack:
            app.loader.import_default_modules()
            self.redis_url = stack.enter_context(throwaway_redis())
            stack.enter_context(isolated(app, self.redis_url, self._on_message))
            store = extension_of(app).store
            clock.stop(store, start.timestamp() if start else time.time() // DAY * DAY)
            self._driver = Driver(store)
            stack.callback(self._driver.close)
            stack.enter_context(self._driver.clock.in_force(WORKER_AND_SENDER))
            self.tenancy = Tenancy(app)
            self._follow_app()
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Fleet:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self._driver.clock.now / 1000, timezone.utc)

    def advance(self, duration: Duration) -> None:
        """Moves the clock, and runs nothing."""
        self._move_to(self._after(duration))
        self._follow_app().node.lease.routine.poke()
        self._driver.work()

    def _move_to(self, moment: int) -> None:
        self._driver.clock.move_to(moment)
        (self._worker or self._follow_app()).node.tier_refresh.catch_up()

    def run(self, *, throw: bool = True, limit: int | None = None, duration: Duration = 0) -> list[TaskRun]:
        """Runs all that may start now, one task at a time, and all that those tasks set off.

        With a ``duration`` the clock moves on by that much, and each task runs at the moment when it may start.
        """
        if self._running:
            raise TenancyError("A task cannot call the run() that is running it.")
        most, until = math.inf if limit is None else whole_number("limit", limit, least=0), self._after(duration)
        runs: list[TaskRun] = []
        repeats: dict[tuple[str, datetime], int] = {}
        signals.task_failure.connect(self._on_failure)
        self._running = True
        try:
            while len(runs) < most and (run := self._run_next(until)):
                runs.append(run)
                self._raise_errors(run, throw)
                repeats[run.id, run.started_at] = repeats.get((run.id, run.started_at), 0) + 1
                if repeats[run.id, run.started_at] >= MOST_REPEATS and limit is None:
                    raise TenancyError(f"{run.name} keeps putting itself back with no wait. Give run() a limit.")
            self._driver.work()
            self._raise_errors(None, throw)
        finally:
            self._running = False
            self._errors.clear()
            signals.task_failure.disconnect(self._on_failure)
            # Redis hears how the last task ended.
            self._driver.work()
        return runs

    def _after(self, duration: Duration) -> int:
        return self._driver.clock.now + round(seconds("duration", duration) * 1000)

    def _on_failure(self, sender: Any, task_id: str, exception: BaseException, einfo: Any, **_: object) -> None:
        if einfo is None:
            # It failed before it could run.
            self._errors[task_id] = exception
        elif not sender.request.is_eager:
            # Celery passes on a stand-in for an error that cannot be pickled.
            self._errors[task_id] = sys.exc_info()[1] or exception

    def _raise_errors(self, run: TaskRun | None, throw: bool) -> None:
        errors, self._errors = self._errors, {}
        if run:
            run.error = errors.get(run.id)
        if throw and errors:
            raise next(iter(errors.values()))

    def _follow_app(self) -> Worker:
        """The worker serves every queue and task, so it is restarted for a new one."""
        queues = {queue.name for queue in self.tenancy.queues()} | self._queues
        tasks = set(own_tasks(self.app))
        if self._worker is None or (queues, tasks) != (self._queues, self._tasks):
            if self._worker:
                self._driver.shut_down(self._worker)
            self._queues, self._tasks = queues, tasks
            self._worker = self._driver.start(self.app, sorted(queues), 0, LONGEST_DURATION)
            self._driver.work()
        return self._worker

    def _run_next(self, until: int) -> TaskRun | None:
        driver = self._driver
        while True:
            worker = self._worker or self._follow_app()
            if self._messages and self._messages[0][0] <= driver.clock.now:
                if run := self._deliver(worker, *heapq.heappop(self._messages)[2:]):
                    return run
                continue
            worker.pool.num_processes = 1
            worker.node.claims.wake()
            try:
                driver.work()
                then = min(driver.due_at, self._messages[0][0] if self._messages else math.inf, until)
            finally:
                worker.pool.num_processes = 0
            if worker.pool.submissions:
                submission = worker.pool.submissions.popleft()
                request, grant = submission.attempt.request, submission.attempt.grant
                tenant = Tenant(grant.tenant, grant.tier or None) if grant.tenant else None
                return self._execute(request, tenant, grant.queue, submission.execute)
            if self._follow_app() is worker and not (self._messages and self._messages[0][0] <= driver.clock.now):
                if driver.clock.now >= until:
                    return None
                self._move_to(int(then))

    def _execute(self, request: Any, tenant: str | None, queue: str, execute: Callable[[], object]) -> TaskRun:
        tenant = tenant or carried_tenant(request.request_dict) or None
        run = TaskRun(request.id, request.name, tenant, tuple(request.args), dict(request.kwargs), queue, self.now)
        execute()
        return run

    # What goes through the broker: tasks with other base classes, and those that a worker has to adopt

    def _on_message(self, queue: str, message: Any) -> None:
        headers = message.headers or {}
        if "task" not in headers and isinstance(message.payload, dict) and "task" in message.payload:
            headers = hybrid_to_proto2(message, message.payload)[1]
        # Events and remote control have no listener.
        if "task" in headers:
            eta = None if headers["task"] in self._tasks else maybe_iso8601(headers.get("eta"))
            wait = max(maybe_make_aware(eta).timestamp() - time.time(), 0) if eta else 0
            due = self._driver.clock.now + math.floor(wait * 1000)
            heapq.heappush(self._messages, (due, next(self._serials), queue, message))

    def _deliver(self, worker: Worker, queue: str, message: Any) -> TaskRun | None:
        is_old = "task" not in message.headers
        body, headers, *_ = hybrid_to_proto2(message, message.payload) if is_old else (message.payload, message.headers)
        if headers["task"] not in self.app.tasks:
            self._errors[headers["id"]] = NotRegistered(headers["task"])
            return None
        if headers["task"] in self._tasks:
            message.tenancy_queue = queue
            worker.node.adoption.on_message(message, None)
            self._driver.work()
            return None
        task = self.app.tasks[headers["task"]]
        request: Any = Request(message, app=self.app, task=task, body=body, headers=headers, decoded=True)
        return self._execute(request, None, queue, request.execute)
