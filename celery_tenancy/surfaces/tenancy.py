"""``Tenancy``: seeing and steering a running fleet."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .. import signals
from ..control.commands import Commands, Progress
from ..model.errors import ConfigurationError, NotFound, TenancyError
from ..model.history import WorkerInfo
from ..model.limits import Limit, group_key
from ..model.rates import Rate, RateText, parse_rate
from ..model.reports import Finding, LimitInfo, PauseInfo, QueueInfo, TaskStatus, TenantInfo
from ..model.scopes import Scope
from ..model.settings import OVERRIDABLE, parse_fields
from ..model.tenants import TenantId, tenant_id
from ..model.text import Duration, choose, counted, seconds, shorten, whole_number
from ..slots.processor import processors_of, tick_interval
from ..store import controls, history, listing, removal, reports
from ..store.policy import declared_limits
from ..store.tiers import record_tiers
from ..tasks.base import own_tasks
from . import doctor
from .accounts import Accounts
from .listings import Listings
from .operator import selection
from .pressure import Pressure
from .repair import Repairs
from .slots import SlotControls

#: In bytes.
LARGE_USAGE = 10_000_000


class Tenancy(Listings, Repairs, Accounts, Pressure, SlotControls):
    """Shows and steers the work of a running fleet.

    Every change is stored in Redis, reaches all workers, applies to the tasks that already wait, and is logged.
    Methods that act on a scope take any combination of ``tenant``, ``queue`` and ``task``, and need at least one.
    """

    # Tiers and limits

    def set_tier(self, tenant: TenantId, tier: str | None) -> None:
        """Puts a tenant on a tier, whatever the resolver says. None hands the tenant back to the resolver."""
        name = None if tier is None else choose("Tier", tier, self._extension.settings.tiers, NotFound)
        if name is None and self._extension.settings.tier_resolver:
            self.refresh_tier(tenant)
        controls.set_tier(self._store, tenant_id(tenant), name)
        self._log("set_tier", tenant_id(tenant), tier=name or "the resolver's")

    def refresh_tier(self, tenant: TenantId) -> str:
        """Asks the resolver again, and returns the tenant's tier. The answer reaches the waiting tasks at once."""
        name = tenant_id(tenant)
        record_tiers(self._store, {name: self._extension.tiers.refresh(name)})
        self._log("refresh_tier", name)
        return str(reports.tenants(self._store, [name])[0].tier)

    def override(self, tenant: TenantId, *, ttl: Duration | None = None, **fields: Any) -> None:
        """Replaces fields of the tier for one tenant, for ``ttl`` if that is given. None lifts a limit."""
        parsed = parse_fields("override", fields, OVERRIDABLE)
        if not parsed or parsed.get("weight", 1) is None:
            raise ConfigurationError(f"override needs a value for one of {', '.join(OVERRIDABLE)}.")
        lasts = None if ttl is None else seconds("ttl", ttl, least=0.001)
        controls.override(self._store, tenant_id(tenant), parsed, lasts)
        self._log("override", tenant_id(tenant), ttl=lasts, **{name: value or "none" for name, value in parsed.items()})

    def remove_override(self, tenant: TenantId) -> None:
        """Ends all of the tenant's overrides."""
        controls.remove_override(self._store, tenant_id(tenant))
        self._log("remove_override", tenant_id(tenant))

    def _known_limits(self) -> dict[str, Rate | int]:
        return declared_limits(task._tenancy for task in own_tasks(self.app).values()) | reports.known_limits(
            self._store
        )

    def set_limit(self, limit: str | Limit, value: RateText | None, *, group: object = None) -> None:
        """Changes a limit's rate or cap, for all of its groups or for one. None restores it."""
        if str(limit).startswith("tier:"):
            raise NotFound(f"{limit} is a tier's limit. Change it for one tenant with override, or in tenancy_tiers.")
        known = self._known_limits()
        names = {*known, *(name for name, _, _ in reports.limit_overrides(self._store) if value is None)}
        name = choose("Limit", getattr(limit, "name", limit), names, NotFound)
        declared, allowance = known.get(name), None
        if value is not None and isinstance(declared, Rate):
            allowance = replace(declared, windows=parse_rate(f"Limit {name!r}", value).windows)
        key = None if group is None else group_key(f"Limit {name!r}", group)
        cap = whole_number(f"Limit {name!r}", value) if value is not None and allowance is None else None
        controls.set_limit(self._store, name, key, allowance or cap)
        self._log("set_limit", limit=name, group=key and shorten(key), value=allowance or cap or "as declared")

    def limits(self) -> list[LimitInfo]:
        """Lists the tasks' limits, with what the code declares and what an operator has set instead."""
        declared = {name: str(allowance) for name, allowance in self._known_limits().items()}
        rows: dict[tuple[str, str | None], str | None] = {(name, None): None for name in declared}
        rows |= {(name, group): str(value) for name, group, value in reports.limit_overrides(self._store)}
        overridden = reports.task_rate_overrides(self._store)
        for name, task in own_tasks(self.app).items():
            instead_of, rate = overridden.get(name, ("", None))
            if task._tenancy.rate:
                declared[f"task:{name}"], rows[f"task:{name}", None] = str(task._tenancy.rate), None
            if instead_of == str(task._tenancy.rate):
                rows[f"task:{name}", None] = str(rate or "none")
        infos = [LimitInfo(name, group, declared.get(name), value) for (name, group), value in rows.items()]
        return sorted(infos, key=lambda info: (info.name, info.group or ""))

    # Reports

    def tenants(self, limit: int | None = None, offset: int = 0) -> list[TenantInfo]:
        """Tenants that have work or an operator's setting, the busiest first."""
        limit = None if limit is None else whole_number("limit", limit)
        return reports.busiest_tenants(self._store, limit, whole_number("offset", offset, least=0))

    def tenant(self, tenant: TenantId) -> TenantInfo:
        """One tenant's tier, counts and overrides, even if it has no work."""
        name = tenant_id(tenant)
        (info,) = reports.tenants(self._store, [name])
        if info.waiting + info.scheduled + info.running == 0:
            # Redis forgets an idle tenant's tier.
            tier, asked_at = self._extension.tiers.for_send(name)
            if tier:
                record_tiers(self._store, {name: (tier, asked_at)})
                (info,) = reports.tenants(self._store, [name])
        return info

    def queues(self) -> list[QueueInfo]:
        """Every queue, with its counts of tasks and workers."""
        return reports.queues(self._store, self._extension.queues.configured())

    def queue(self, name: str) -> QueueInfo:
        """One queue, with its counts of tasks and workers."""
        queues = {queue.name: queue for queue in self.queues()}
        return queues[choose("Queue", name, queues, NotFound)]

    def workers(self) -> list[WorkerInfo]:
        """The workers that are alive."""
        return [
            WorkerInfo(each.hostname, each.queues, each.backlog)
            for each in sorted(reports.workers(self._store), key=str)
        ]

    def status(self, task_id: Any) -> TaskStatus | None:
        """Where a task is, and why it waits. None if the id is unknown, or its record has been dropped."""
        return reports.status(self._store, str(task_id))

    def select_tenant(self, tenants: Iterable[TenantId]) -> str | None:
        """Picks the tenant whose turn it is, for a worker loop of your own. None if all are paused.

        The call counts as that tenant's turn.
        """
        ids = list(dict.fromkeys(map(tenant_id, tenants)))
        return controls.select_tenant(
            self._store, [(each, self._extension.tiers.resolve(each) or False) for each in ids]
        )

    def doctor(self, *, error_texts: bool = True) -> list[Finding]:
        """Finds what is wrong with the set-up. ``error_texts=False`` leaves out the errors of the app's own code."""
        intervals = {name: tick_interval(processor) for name, processor in processors_of(self.app).items()}
        findings = doctor.examine(self._store, self.queues(), self.slots(), intervals, error_texts)
        findings += self._upgrade.findings()
        rows, size = history.usage_size(self._store, self._days(None))
        if rows:
            problem = f"Usage has {counted(rows, 'row')}, which take {size / 1000:,.1f} kB of Redis's memory."
            remedy = "If that is too much, shorten tenancy_usage_ttl." if size > LARGE_USAGE else ""
            findings.append(Finding("info", problem, remedy))
        return findings

    # Steering

    def pause(self, tenant: TenantId | None = None, *, queue: str | None = None, task: Any = None) -> None:
        """Nothing more starts. Running tasks go on, and sends are still accepted."""
        scope = self._scope(tenant, queue, task)
        controls.pause(self._store, scope)
        self._log("pause", **scope.filters)
        if scope == Scope(queue=scope.queue):
            signals.queue_paused.send(scope.queue, queue=scope.queue, task_id=None)

    def resume(self, tenant: TenantId | None = None, *, queue: str | None = None, task: Any = None) -> None:
        """Ends every pause and drain within the scope."""
        scope = self._scope(tenant, queue, task)
        controls.resume(self._store, scope)
        self._log("resume", **scope.filters)

    def drain(self, tenant: TenantId | None = None, *, queue: str | None = None, task: Any = None) -> None:
        """Refuses new sends. The tasks that were already sent still run."""
        scope = self._scope(tenant, queue, task)
        controls.drain(self._store, scope)
        self._log("drain", **scope.filters)

    def pauses(self) -> list[PauseInfo]:
        """Each scope that is paused or draining."""
        rows = sorted(reports.scopes(self._store).items(), key=str)
        return [PauseInfo(*scope, "paused" in row, "draining" in row, row.get("paused_by")) for scope, row in rows]

    def clear(
        self,
        tenant: TenantId | None = None,
        *,
        queue: str | None = None,
        task: Any = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Cancels all that waits, and returns the count. ``progress`` gets the size of each page that is done."""
        scope = self._scope(tenant, queue, task)
        if dry_run:
            return self._count_waiting(scope)
        self._log("clear", **scope.filters)
        return Commands(self.app).evict(scope, "cancel", progress)

    def _count_waiting(self, scope: Scope) -> int:
        if scope.task or (scope.tenant and scope.queue):
            return removal.evict(self._store, scope, "count")[0]
        counts = reports.tenants(self._store, [scope.tenant])[0] if scope.tenant else self.queue(str(scope.queue))
        return counts.waiting + counts.scheduled

    def count_running(self, tenant: TenantId | None = None, *, queue: str | None = None, task: Any = None) -> int:
        """How many of a scope's tasks run. ``clear(dry_run=True)`` counts those that wait."""
        return removal.abort_running(self._store, self._scope(tenant, queue, task), dry_run=True)

    def cancel_all(
        self,
        tenant: TenantId | None = None,
        *,
        queue: str | None = None,
        task: Any = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Cancels the waiting tasks, and fires the abort signal of the running ones. Returns the count of both."""
        scope = self._scope(tenant, queue, task)
        if dry_run:
            return self._count_waiting(scope) + removal.abort_running(self._store, scope, dry_run=True)
        self._log("cancel_all", **scope.filters)
        return Commands(self.app).cancel_all(scope, progress)

    def cancel(self, task_id: Any) -> bool:
        """Cancels a waiting task or aborts a running one. Returns whether there was one."""
        status = self.status(task_id)
        self._log("cancel", status.tenant if status else None, id=task_id, task=status and status.task)
        return Commands(self.app).revoke([removal.id_mark(task_id)]) == ["cancelled"]

    def cancel_each(self, task_ids: Iterable[Any], *, tenant: TenantId | None = None, dry_run: bool = False) -> int:
        """Cancels or aborts the unfinished tasks that have these ids, and returns their count.

        With a ``tenant``, other tenants' tasks are left alone, even those that have one of the ids.
        """
        owner = self._filter(tenant, None, None).tenant
        ids = list(dict.fromkeys(map(str, selection(task_ids))))
        found = [each for each in listing.find(self._store, ids) if owner in (None, each.tenant)]
        if found and not dry_run:
            self._log_tasks("cancel", found)
            Commands(self.app).revoke(list(dict.fromkeys(removal.id_mark(each.id) for each in found)), owner)
        return len(found)

    def clean(
        self,
        *,
        queue: str | None = None,
        retention: Duration | None = None,
        keep: int | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Drops finished tasks' records that are older than ``retention`` or beyond the newest ``keep``."""
        settings = self._extension.settings
        if retention is None and keep is None:
            retention, keep = settings.status_ttl, settings.status_max
        if not dry_run:
            self._log("clean", queue=queue, retention=retention, keep=keep)
        return removal.clean(
            self._store,
            queue=queue and self.queue(queue).name,
            retention=None if retention is None else seconds("retention", retention),
            keep=None if keep is None else whole_number("max", keep, least=0),
            dry_run=dry_run,
            progress=progress,
        )

    def release(self, *, queue: str | None = None, dry_run: bool = False, progress: Progress | None = None) -> int:
        """Hands the Redis backlog back to the broker, and returns the count."""
        queues = [self.queue(queue)] if queue else self.queues()
        if dry_run:
            return sum(each.waiting + each.scheduled for each in queues)
        names = [each.name for each in queues]
        for worker in reports.workers(self._store):
            if worker.backlog == "redis" and set(worker.queues) & set(names):
                raise TenancyError(
                    f"The worker {worker.hostname} would adopt the tasks again. Stop the workers that use the"
                    " Redis backlog first."
                )
        released = sum(Commands(self.app).evict(Scope(queue=name), "release", progress) for name in names)
        if self._extension.backlog.in_broker and not released:
            raise TenancyError("There is nothing to release: with this backlog, tasks already wait in the broker.")
        self._log("release", queue=queue, count=released)
        return released

    def is_upgrading(self) -> bool:
        """Whether the previous release can still use this Redis, which it can until the upgrade is finished."""
        return any(self._upgrade.findings())

    def finish_upgrade(self) -> bool:
        """Shuts the previous release out of the store now. Returns False if there is no upgrade to finish."""
        finished = self._upgrade.finish()
        if finished:
            self._log("finish_upgrade")
        return finished
