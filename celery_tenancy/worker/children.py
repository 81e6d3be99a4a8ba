"""A prefork pool's children as they come and go. A task admitted for one that is not up would start late."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..compat import prefork, private

#: A child that seemed to be over its memory limit, and is still there after this long, was not.
EXIT_SECONDS = 10


class Children:
    """The event loop owns it."""

    def __init__(self, consumer: Any) -> None:
        self._consumer, self._pool = consumer, consumer.pool
        self.most_tasks = consumer.pool.options.get("maxtasksperchild")
        self.autoscaler: Any = getattr(consumer.controller, "autoscaler", None)
        self._tasks_run: Counter[int] = Counter()

    @property
    def _unborn(self) -> int:
        autoscaler = self.autoscaler
        return int(autoscaler.max_concurrency - autoscaler.processes) if autoscaler else 0

    def can_grow(self) -> bool:
        """An autoscaler adds a child only for a task that has arrived, so one task has to come early."""
        return self._unborn > 0 and not prefork.has_starting_child(self._pool)

    def are_changing(self, running: int) -> bool:
        """Whether some child is neither idle nor running. Nothing wakes the dispatcher when it is replaced or up."""
        return bool(private.idle_children(self._pool) + running < self._pool.num_processes)

    def keep_up(self, running: int) -> None:
        """After that early task the pool doubles, since it would be slow to grow by one child at a time."""
        autoscaler = self.autoscaler
        if running >= autoscaler.processes and prefork.has_starting_child(self._pool):
            more = min(autoscaler.processes - 1, self._unborn)
            if more > 0:
                autoscaler.scale_up(more)
                self._pool.maintain_pool()

    def count_task(self, pid: int | None) -> None:
        if pid:
            self._tasks_run[pid] += 1
            if self._tasks_run[pid] >= self.most_tasks:
                prefork.set_takes_jobs(self._pool, pid, False)
                staying = set(private.child_pids(self._pool)) - {pid}
                self._tasks_run = Counter({each: self._tasks_run[each] for each in staying})

    def expect_exit(self, pid: int) -> None:
        prefork.set_takes_jobs(self._pool, pid, False)
        self._consumer.hub.call_later(EXIT_SECONDS, prefork.set_takes_jobs, self._pool, pid, True)
