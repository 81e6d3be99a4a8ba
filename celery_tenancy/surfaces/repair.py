"""The part of ``Tenancy`` that lists failures, and replays or discards them."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from typing import Any

from ..control.commands import Commands, Progress
from ..control.replay import replay
from ..model.errors import ConfigurationError, NotFound
from ..model.history import FailedTask, FailureGroup, Page
from ..model.references import id_and_job
from ..model.scopes import Scope
from ..model.tenants import TenantId, tenant_id
from ..model.text import Duration, brief, point_in_time
from ..store import failure_index, failures, listing, reports
from ..store.failure_index import Filter
from ..store.failures import Kept, Replay
from ..store.tiers import record_tiers
from .operator import Operator, page_size, selection

#: The Unix time of 9999-01-01. A little later, ``datetime`` ends.
LATEST_SINCE = 253_370_764_800
#: This keeps a script at about a millisecond.
TAKEN_AT_ONCE = 25
NONE_KEPT = "This app is on the broker backlog, which keeps no failures."

Since = Duration | str | date | None


def _replayable(page: list[Kept], dry_run: bool) -> list[Kept]:
    """A dry run has not read the messages, so it cannot tell a damaged one."""
    return [kept for kept in page if kept.info.can_replay and (dry_run or kept.info.argsrepr is not None)]


class Repairs(Operator):
    def _past_scope(self, tenant: TenantId | None, queue: str | None, task: Any) -> Scope:
        """A failure may have outlived its queue, or the code of its task."""
        known = failure_index.groups(self._store, Scope()) if queue or task else []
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
            unix_time = point_in_time("since", since, reports.now(self._store) / 1000)
            if unix_time >= LATEST_SINCE:
                raise ConfigurationError(f"since must be before the year 9999, not {brief(since)}.")
            earliest = max(round(unix_time * 1e6), 1)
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
        task_id: Any = None,
        limit: int = 50,
        after: str | None = None,
    ) -> Page[FailedTask]:
        """Tasks that failed for good, the newest first. ``error`` is the name of the exception's class."""
        if after is not None and not re.fullmatch(r"[0-9]{1,16}", str(after)):
            raise ConfigurationError(f"after must be the `next` of an earlier page, not {brief(after)}.")
        wanted, size = self._failures(tenant, queue, task, error, since), page_size(limit)
        wanted = wanted._replace(before=int(after or 0), ids=() if task_id is None else [str(task_id)])
        pages = failures.scan(self._store, wanted, details=True, size=min(size + 1, 100))
        found = list(itertools.islice(itertools.chain.from_iterable(pages), size + 1))
        return Page((kept.info for kept in found[:size]), str(found[size - 1].at) if found[size:] else None)

    def _read(self, wanted: Filter, *, details: bool) -> Iterator[Kept]:
        return itertools.chain.from_iterable(failures.scan(self._store, wanted, details=details))

    def _latest(self, task_ids: set[str], scope: Scope) -> list[Kept]:
        latest: dict[str, Kept] = {}
        for kept in self._read(Filter(scope, ids=task_ids), details=False) if task_ids else ():
            first = latest.setdefault(kept.info.id, kept).info
            if first.tenant != kept.info.tenant:
                raise ConfigurationError(
                    f"Tasks with the id {brief(first.id)} have failed for several tenants, such as"
                    f" {brief(first.tenant)} and {brief(kept.info.tenant)}. Name the tenant, or one failure."
                )
            if scope.tenant and len(latest) == len(task_ids):
                break
        return list(latest.values())

    def _kept(self, named: Iterable[Any], tenant: TenantId | None, *, details: bool = True) -> Iterator[Kept]:
        """The failures that are meant, as far as they are kept, in the order sent."""
        scope, names = self._filter(tenant, None, None), set(map(id_and_job, named))
        latest = self._latest({task_id for task_id, job in names if job is None}, scope)
        # The number of a job from format 1 is the time of its send in tens of microseconds.
        names |= {(task_id, job[:-1]) for task_id, job in names if job and job.endswith("0")}
        names.update((kept.info.id, kept.job) for kept in latest)
        jobs = sorted({job for _, job in names if job})
        for kept in self._read(Filter(scope, jobs=jobs), details=details) if jobs else ():
            # A large message is read after its record, and somebody may have taken both in between.
            is_doubtful = details and kept.info.can_replay and not kept.message
            if (kept.info.id, kept.job) in names:
                yield from self._read(Filter(jobs=[kept.job]), details=True) if is_doubtful else [kept]

    def failure(self, task_id: Any, *, tenant: TenantId | None = None) -> FailedTask | None:
        """The task's latest failure, if that is still kept.

        If the id has failed for several tenants, name the ``tenant``. ``failed(task_id=...)`` lists them all.
        """
        return next((kept.info for kept in self._kept([task_id], tenant)), None)

    def failure_groups(
        self, tenant: TenantId | None = None, *, queue: str | None = None, task: Any = None
    ) -> list[FailureGroup]:
        """How many failures are kept for each error, task and queue, the most first."""
        return failure_index.groups(self._store, self._past_scope(tenant, queue, task))

    def _replay(self, page: Sequence[Kept]) -> list[Replay]:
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

    def _take_one(
        self, action: str, failure: Any, tenant: TenantId | None, take: Callable[[Sequence[Kept]], Sequence[Any]]
    ) -> Any:
        found = list(self._kept([failure], tenant))
        taken = take(found)
        if not taken:
            cause = NONE_KEPT if self._extension.backlog.in_broker else "It may have been replayed or discarded."
            raise NotFound(f"No failure of task {brief(id_and_job(failure)[0])} is kept. {cause}")
        self._log_tasks(action, [found[0].info])
        return taken[0]

    def replay(self, task_id: Any, *, tenant: TenantId | None = None) -> Any:
        """Sends a failed task again, as a new task that resumes from its checkpoint. Returns its ``AsyncResult``.

        An id stands for the failure that ``failure`` returns. Pass a ``FailedTask`` instead to mean just that one.
        """
        return self.app.AsyncResult(self._take_one("replay", task_id, tenant, self._replay).id)

    def discard(self, task_id: Any, *, tenant: TenantId | None = None) -> None:
        """Drops a failure, named as for ``replay``. If it holds its key, the next task of that key can start."""
        self._take_one("discard", task_id, tenant, self._discard)

    def _take_each(self, action: str, named: Iterable[Any], tenant: TenantId | None, dry_run: bool) -> int:
        replays, count = action == "replay", 0
        found = self._kept(selection(named), tenant, details=replays and not dry_run)
        while page := list(itertools.islice(found, TAKEN_AT_ONCE)):
            page = _replayable(page, dry_run) if replays else page
            if page and not dry_run:
                taken = {each.job for each in (self._replay(page) if replays else self._discard(page))}
                page = [kept for kept in page if kept.job in taken]
                self._log_tasks(action, [kept.info for kept in page])
            count += len(page)
        return count

    def replay_each(self, failures: Iterable[Any], *, tenant: TenantId | None = None, dry_run: bool = False) -> int:
        """``replay`` for several failures. It skips those that are gone or have no message, and returns the count."""
        return self._take_each("replay", failures, tenant, dry_run)

    def discard_each(self, failures: Iterable[Any], *, tenant: TenantId | None = None, dry_run: bool = False) -> int:
        """``discard`` for several failures. It skips those that are gone, and returns the count."""
        return self._take_each("discard", failures, tenant, dry_run)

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
            details, size = replays and not dry_run, 300 if dry_run else TAKEN_AT_ONCE
            for page in failures.scan(self._store, wanted, details=details, size=size, oldest_first=True):
                page = _replayable(page, dry_run) if replays else page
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
