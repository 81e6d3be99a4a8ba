"""What may take long, and so is done away from the event loop: results, signals and changes of policy."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .. import signals
from ..control.results import Results
from ..store.connection import OUTAGES
from ..store.work import Announcements, Registration
from .routine import Routine

logger = logging.getLogger(__name__)

RECHECK_SECONDS = 0.06


class Housekeeper:
    def __init__(self, results: Results, worker: Registration, tasks: Mapping[str, Any]) -> None:
        self._results, self._worker, self._tasks = results, worker, tasks
        self._calls: deque[Callable[[], object]] = deque()
        self.owes_results = False
        self.routine = Routine("The tenancy housekeeper", self.work)

    def add(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        self.routine.poke()

    def conclude(self, message: Any, error: Exception) -> None:
        """Gives its final result to a task that will not run."""
        self.add(partial(self._results.write, message.headers["task"], message.headers["id"], message, error))

    def announce(self, heard: Announcements) -> None:
        for name, tenant, limit, group, wait in heard.holds if signals.task_rate_limited.receivers else ():
            held = {"tenant": tenant or None, "limit": limit or None, "group": group or None}
            self.add(partial(signals.task_rate_limited.send, self._tasks.get(name), **held, countdown=wait / 1000))
        for queue, task_id in heard.pauses:
            logger.error("The queue %r is paused, because task %s failed.", queue, task_id)
            self.add(partial(signals.queue_paused.send, queue, queue=queue, task_id=task_id))
        if heard.has_endings:
            self.owes_results = True
            self.routine.poke()

    def work(self) -> float | None:
        while self._calls:
            call = self._calls.popleft()
            try:
                call()
            except OUTAGES:
                self._calls.appendleft(call)
                raise
        if self.owes_results:
            self.owes_results = False
            if self._results.write_owed(self._worker.queues):
                self.owes_results = True
        return RECHECK_SECONDS if self.owes_results else None
