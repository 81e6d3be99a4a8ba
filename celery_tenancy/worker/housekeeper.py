"""What may take long, and so is done away from the event loop: results, signals and changes of policy."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .. import signals
from ..control.endings import Endings
from ..control.results import Results
from ..store.retries import OUTAGES
from ..store.work import Announcements, Registration
from .routine import Routine

logger = logging.getLogger(__name__)

RECHECK_SECONDS = 0.06


class Housekeeper:
    def __init__(self, results: Results, endings: Endings, worker: Registration, tasks: Mapping[str, Any]) -> None:
        self._results, self._endings, self._worker, self._tasks = results, endings, worker, tasks
        self._calls: deque[Callable[[], object]] = deque()
        self.owes_results = False
        #: The queues that may have announcements.
        self._announced: set[str] = set()
        self.routine = Routine("The tenancy housekeeper", self.work)

    def look_for_announcements(self, *queues: str) -> None:
        self._announced.update(set(queues).intersection(self._worker.queues))
        self.routine.poke()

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
        """Takes endings a few pages at a time, so that a big clear holds up nothing else on this thread."""
        self._make_calls()
        taken, postponed = 0, False
        if self.owes_results:
            self.owes_results = False
            for queue in self._worker.queues:
                more, later = self._endings.finish_some(queue)
                taken, postponed = taken + more, postponed or later
            self.owes_results |= bool(taken or postponed)
        for queue in list(self._announced):
            self._announced.discard(queue)
            if calls := self._endings.take_announcements(queue):
                self._announced.add(queue)
                self._calls += calls
        return 0 if taken or self._calls else RECHECK_SECONDS if postponed else None

    def finish(self) -> None:
        """At shutdown: what this worker's last reports left owed, but not a whole backlog of endings."""
        self.owes_results = True
        self._announced.clear()
        self.work()

    def _make_calls(self) -> None:
        while self._calls:
            call = self._calls.popleft()
            try:
                call()
            except OUTAGES:
                self._calls.appendleft(call)
                raise
