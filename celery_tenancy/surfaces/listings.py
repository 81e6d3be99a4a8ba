"""The part of ``Tenancy`` that lists the tasks that wait, are scheduled or run."""

from __future__ import annotations

from typing import Any

from ..model.errors import ConfigurationError
from ..model.history import Page, TaskInfo
from ..model.reports import TaskState
from ..model.tenants import TenantId
from ..model.text import brief, choose
from ..store import listing
from .operator import Operator, page_size

LONGEST_SEARCH = 1024


class Listings(Operator):
    def tasks(
        self,
        tenant: TenantId | None = None,
        *,
        queue: str | None = None,
        task: Any = None,
        state: str | None = None,
        contains: str | None = None,
        limit: int = 50,
        after: str | None = None,
        search_arguments: bool = True,
    ) -> Page[TaskInfo]:
        """Tasks that run, then those that wait, then those that are scheduled.

        ``contains`` searches ids and argument text. One call looks at a bounded number of tasks, so go on while the
        page has a ``next``.
        """
        wanted = None if state is None else TaskState(choose("state", state, map(str, listing.PARTS_OF)))
        if contains is not None and not 0 < len(contains := str(contains)) <= LONGEST_SEARCH:
            raise ConfigurationError(f"contains must be 1 to {LONGEST_SEARCH} characters, not {brief(contains)}.")
        # First, or its error would tell a tenant which queues exist.
        listing.read_cursor(after)
        scope, size = self._filter(tenant, queue, task), page_size(limit)
        return listing.tasks(
            self._store, scope, state=wanted, text=contains, in_arguments=search_arguments, limit=size, after=after
        )

    def task(self, task_id: Any) -> TaskInfo | None:
        """A task that waits, is scheduled or runs. ``status`` also knows those that have finished."""
        return next(iter(self.tasks_with_id(task_id)), None)

    def tasks_with_id(self, task_id: Any) -> list[TaskInfo]:
        """Every unfinished task with this id, in the order sent. There can be several if senders choose the ids."""
        return listing.find(self._store, [str(task_id)])
