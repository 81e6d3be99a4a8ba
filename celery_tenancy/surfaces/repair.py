"""The part of ``Tenancy`` that lists single tasks, and replays or discards failures."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any

from ..control.commands import Commands, Progress
from ..control.replay import replay
from ..model.errors import ConfigurationError, NotFound
from ..model.history import FailedTask, FailureGroup, Page, TaskInfo
from ..model.reports import TaskState
from ..model.scopes import Scope
from ..model.tenants import TenantId, tenant_id
from ..model.text import Duration, brief, choose, point_in_time, whole_number
from ..store import failures, listing, reports
from ..store.failures import Filter, Kept, Replay
from ..store.tiers import record_tiers
from .operator import Operator

LARGEST_PAGE, LONGEST_SEARCH = 1000, 1024
NONE_KEPT = "This app is on the broker backlog, which keeps no failures."

Since = Duration | str | date | None


def _page_size(limit: int) -> int:
    size = whole_number("limit", limit)
    if size > LARGEST_PAGE:
        raise ConfigurationError(f"limit is {size}; a page has at most {LARGEST_PAGE}. Go on with after=page.next.")
    return size


class Repairs(Operator):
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
        scope, size = self._filter(tenant, queue, task), _page_size(limit)
        return listing.tasks(
            self._store, scope, state=wanted, text=contains, in_arguments=search_arguments, limit=size, after=after
        )

    def task(self, task_id: Any) -> TaskInfo | None:
        """A task that waits, is scheduled or runs. ``status`` also knows those that have finished."""
        return next(iter(self.tasks_with_id(task_id)), None)

    def tasks_with_id(self, task_id: Any) -> list[TaskInfo]:
        """There can be several, as a sender may choose the id."""
        return listing.find(self._store, str(task_id))

    def _past_scope(self, tenant: TenantId | None, queue: str | None, task: Any) -> Scope:
        """A failure may have outlived its queue, or the code of its task."""
        known = failures.groups(self._store, Scope()) if queue or task else []
        name = getattr(task, "name", task)
        return Scope(
            None if tenant is None else tenant_id(tenant),
            queue if queue is None or any(each.queue == queue for each in known) else self._queue_name(queue),
            name if name is None or any(each.task == name for each in known) else self._task_name(name),
        )

    def _failures(
        self, tenant: TenantId | None, queue: str | None, task: Any, error: str | None, since: Since
    ) -> Filter:
        earliest = None
        if since is not None:
            earliest = max(round(point_in_time("since", since, reports.now(self._store) / 1000) * 1e6), 1)
        name = None if error is None else str(getattr(error, "__name__", error)).strip()
        if name == "":
            raise ConfigurationError("error must be the name of an exception's class, but it is empty.")
        return Filter(self._past_scope(tenant, queue, task), name, earliest)

    def failed(
        self,
        tenant: TenantId | None = None,
        *,
        queue: str | None = None,
        task: Any = None,
        error: str | None = None,
        since: Since = None,
        limit: int = 50,
        after: str | None = None,
    ) -> Page[FailedTask]:
        """Tasks that failed for good, the newest first. ``error`` is the name of the exception's class."""
        if after is not None and not (str(after).isdecimal() and len(str(after)) < 18):
            raise ConfigurationError(f"after must be the `next` of an earlier page, not {brief(after)}.")
        wanted, size = (
            self._failures(tenant, queue, task, error, since)._replace(before=int(after or 0)),
            _page_size(limit),
        )
        pages = failures.scan(self._store, wanted, details=True, size=min(size + 1, 100))
        found = list(itertools.islice(itertools.chain.from_iterable(pages), size + 1))
        return Page((kept.info for kept in found[:size]), str(found[size - 1].at) if found[size:] else None)

    def _kept(self, task_id: Any) -> list[Kept]:
        def read() -> list[Kept]:
            return next(failures.scan(self._store, Filter(id=str(task_id)), details=True)) if str(task_id) else []

        found = read()
        # A large message is read after its record, and somebody may have taken both in between.
        return read() if any(kept.info.can_replay and not kept.message for kept in found) else found

    def failure(self, task_id: Any) -> FailedTask | None:
        """The task's latest failure, if that is still kept."""
        return next((kept.info for kept in self._kept(task_id)), None)

    def failure_groups(
        self, tenant: TenantId | None = None, *, queue: str | None = None, task: Any = None
    ) -> list[FailureGroup]:
        """How many failures are kept for each error, task and queue, the most first."""
        return failures.groups(self._store, self._past_scope(tenant, queue, task))

    def _replay(self, page: Sequence[Kept]) -> list[str]:
        # Celery may not have heard of a death yet. Later, that would fail the links which the replay carries on.
        # The task may also turn out to have succeeded, which drops its failure.
        if queues := {kept.info.queue for kept in page if kept.info.error == "WorkerLostError"}:
            Commands(self.app).store_owed_results(queues)
        # Redis forgets an idle tenant's tier, and the replays would start on the default one.
        answers = self._extension.tiers.for_adoption(filter(None, (kept.info.tenant for kept in page)))
        record_tiers(self._store, {tenant: (tier, at) for tenant, (tier, at) in answers.items() if tier})
        return replay(self.app, self._store, page)

    def _discard(self, page: Sequence[Kept]) -> list[Replay]:
        return failures.take(self._store, [Replay(kept.job) for kept in page]) if page else []

    def _take_one(self, action: str, task_id: Any, take: Callable[[Sequence[Kept]], Sequence[Any]]) -> Any:
        found = self._kept(task_id)
        taken = take(found)
        if not taken:
            cause = NONE_KEPT if self._extension.backlog.in_broker else "It may have been replayed or discarded."
            raise NotFound(f"No failure of task {brief(str(task_id))} is kept. {cause}")
        self._log(action, found[0].info.tenant, id=task_id, task=found[0].info.task)
        return taken[0]

    def replay(self, task_id: Any) -> Any:
        """Sends a failed task again, as a new task that resumes from its checkpoint. Returns its ``AsyncResult``."""
        return self.app.AsyncResult(self._take_one("replay", task_id, self._replay))

    def discard(self, task_id: Any) -> None:
        """Drops a failure. If it holds its key, the next task of that key can start."""
        self._take_one("discard", task_id, self._discard)

    def _take_all(self, action: str, wanted: Filter, dry_run: bool, progress: Progress | None) -> int:
        if not (wanted.scope.filters or wanted.error or wanted.since):
            raise ConfigurationError(
                f"{action} needs at least one filter: a tenant, a queue, a task, an error or since."
            )
        replays, count = action == "replay_all", 0
        since = wanted.since and listing.moment(wanted.since).replace(microsecond=0)
        filters: dict[str, Any] = {**wanted.scope.filters, "error": wanted.error, "since": since}
        with contextlib.ExitStack() as stack:
            if not dry_run:
                # Also when it is interrupted.
                stack.callback(lambda: self._log(action, **filters, count=count))
            details, size = replays and not dry_run, 300 if dry_run else 25
            for page in failures.scan(self._store, wanted, details=details, size=size, oldest_first=True):
                if replays:
                    page = [
                        kept for kept in page if kept.info.can_replay and (dry_run or kept.info.argsrepr is not None)
                    ]
                done = len(page if dry_run else self._replay(page) if replays else self._discard(page))
                count += done
                if progress:
                    progress(done)
        return count

    def replay_all(
        self,
        tenant: TenantId | None = None,
        *,
        queue: str | None = None,
        task: Any = None,
        error: str | None = None,
        since: Since = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Replays the failures that match and have their messages, and returns the count. It is safe to run again."""
        return self._take_all("replay_all", self._failures(tenant, queue, task, error, since), dry_run, progress)

    def discard_all(
        self,
        tenant: TenantId | None = None,
        *,
        queue: str | None = None,
        task: Any = None,
        error: str | None = None,
        since: Since = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Discards the failures that match, and returns the count."""
        return self._take_all("discard_all", self._failures(tenant, queue, task, error, since), dry_run, progress)
