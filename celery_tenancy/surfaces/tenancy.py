"""``Tenancy``: seeing and steering a running fleet."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .. import signals
from ..app.extension import extension_of
from ..control.commands import Commands, Progress
from ..model.errors import ConfigurationError, NotFound, TenancyError
from ..model.limits import Limit, group_key
from ..model.rates import Rate, RateText, parse_rate
from ..model.reports import Finding, LimitInfo, QueueInfo, SlotFailure, SlotInfo, TaskStatus, TenantInfo
from ..model.scopes import Scope
from ..model.settings import OVERRIDABLE, parse_fields
from ..model.slots import Failure
from ..model.slots import Progress as SlotProgress
from ..model.tenants import TenantId, tenant_id
from ..model.text import Duration, choose, seconds, whole_number
from ..slots.processor import SlotProcessor, processors_of, tick_interval, timetable_of
from ..store import controls, removal, reports, slots
from ..store.connection import Store
from ..store.policy import declared_limits
from ..store.tiers import record_tiers
from ..tasks.base import own_tasks
from . import doctor


class Tenancy:
    """Every change is stored in Redis, reaches all workers, and applies to the tasks that already wait.

    Methods that act on a scope take exactly one of ``tenant``, ``queue`` and ``task``.
    """

    def __init__(self, app: Any) -> None:
        self.app = app
        self._extension = extension_of(app)

    @property
    def _store(self) -> Store:
        return self._extension.store

    def _scope(self, tenant: TenantId | None, queue: str | None, task: Any) -> tuple[str, str]:
        if sum(each is not None for each in (tenant, queue, task)) != 1:
            raise ConfigurationError("Name exactly one scope: a tenant, a queue or a task.")
        if tenant is not None:
            return "tenant", tenant_id(tenant)
        if queue is not None:
            return "queue", self.queue(queue).name
        name, known = getattr(task, "name", task), {*own_tasks(self.app), *reports.deployed(self._store, "task")}
        if name not in known:
            known |= {
                *(scope.task for scope in reports.scopes(self._store) if scope.task),
                *reports.controlled(self._store, "task"),
                *(each for _, each in reports.waiting_tasks(self._store)),
            }
        return "task", choose("Task (with a celery_tenancy base class)", name, known, NotFound)

    # Tiers and limits

    def set_tier(self, tenant: TenantId, tier: str | None) -> None:
        """Outranks the resolver. None hands the tenant back to it."""
        name = None if tier is None else choose("Tier", tier, self._extension.settings.tiers, NotFound)
        if name is None and self._extension.settings.tier_resolver:
            self.refresh_tier(tenant)
        controls.set_tier(self._store, tenant_id(tenant), name)

    def refresh_tier(self, tenant: TenantId) -> str:
        """Asks the resolver again, and returns the tenant's tier. The answer reaches the waiting tasks at once."""
        name = tenant_id(tenant)
        record_tiers(self._store, {name: self._extension.tiers.refresh(name)})
        return str(reports.tenants(self._store, [name])[0].tier)

    def override(self, tenant: TenantId, *, ttl: Duration | None = None, **fields: Any) -> None:
        """Lays tier fields over one tenant's tier, for ``ttl`` if that is given. A limit of None is lifted."""
        parsed = parse_fields("override", fields, OVERRIDABLE)
        if not parsed or parsed.get("weight", 1) is None:
            raise ConfigurationError(f"override needs a value for one of {', '.join(OVERRIDABLE)}.")
        lasts = None if ttl is None else seconds("ttl", ttl, least=0.001)
        controls.override(self._store, tenant_id(tenant), parsed, lasts)

    def remove_override(self, tenant: TenantId) -> None:
        controls.remove_override(self._store, tenant_id(tenant))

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

    def limits(self) -> list[LimitInfo]:
        """Each limit, each group with a limit of its own, and each task under ``control.rate_limit``."""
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
        offset = whole_number("offset", offset, least=0)
        infos = reports.tenants(self._store, reports.busiest_tenants(self._store, limit, offset))
        infos.sort(key=lambda info: (-info.waiting - info.scheduled - info.running, info.id))
        return infos[offset:] if limit is None else infos

    def tenant(self, tenant: TenantId) -> TenantInfo:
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
        return reports.queues(self._store, self._extension.queues.configured())

    def queue(self, name: str) -> QueueInfo:
        queues = {queue.name: queue for queue in self.queues()}
        return queues[choose("Queue", name, queues, NotFound)]

    def status(self, task_id: Any) -> TaskStatus | None:
        """None if the id is unknown, or its record has been dropped."""
        return reports.status(self._store, str(task_id))

    def select_tenant(self, tenants: Iterable[TenantId]) -> str | None:
        """Whose turn it is, for a worker of your own. The turn is then taken. None if all are paused."""
        ids = list(dict.fromkeys(map(tenant_id, tenants)))
        return controls.select_tenant(
            self._store, [(each, self._extension.tiers.resolve(each) or False) for each in ids]
        )

    def doctor(self) -> list[Finding]:
        intervals = {name: tick_interval(processor) for name, processor in processors_of(self.app).items()}
        return doctor.examine(self._store, self.queues(), self.slots(), intervals)

    # Steering

    def pause(self, tenant: TenantId | None = None, *, queue: str | None = None, task: Any = None) -> None:
        """Nothing more starts. Running tasks go on, and sends are still accepted."""
        scope, name = self._scope(tenant, queue, task)
        controls.pause(self._store, Scope(**{scope: name}))
        if scope == "queue":
            signals.queue_paused.send(name, queue=name, task_id=None)

    def resume(self, tenant: TenantId | None = None, *, queue: str | None = None, task: Any = None) -> None:
        """Ends a pause or a drain."""
        controls.resume(self._store, Scope(**dict([self._scope(tenant, queue, task)])))

    def drain(self, tenant: TenantId | None = None, *, queue: str | None = None, task: Any = None) -> None:
        """Refuses new sends, and finishes the rest."""
        controls.drain(self._store, Scope(**dict([self._scope(tenant, queue, task)])))

    def clear(
        self,
        tenant: TenantId | None = None,
        *,
        queue: str | None = None,
        task: Any = None,
        progress: Progress | None = None,
    ) -> int:
        """Cancels all that waits, and returns the count. ``progress`` gets the size of each page that is done."""
        return Commands(self.app).evict(*self._scope(tenant, queue, task), "cancel", progress)

    def cancel_all(
        self,
        tenant: TenantId | None = None,
        *,
        queue: str | None = None,
        task: Any = None,
        progress: Progress | None = None,
    ) -> int:
        """``clear``, and aborts all that runs. Returns the count of both."""
        return Commands(self.app).cancel_all(*self._scope(tenant, queue, task), progress)

    def cancel(self, task_id: Any) -> bool:
        """Cancels a waiting task or aborts a running one. Returns whether there was one."""
        return Commands(self.app).revoke([removal.id_mark(task_id)]) == ["cancelled"]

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
        return removal.clean(
            self._store,
            queue=queue and self.queue(queue).name,
            retention=None if retention is None else seconds("retention", retention),
            keep=None if keep is None else whole_number("max", keep, least=0),
            dry_run=dry_run,
            progress=progress,
        )

    def release(self, *, queue: str | None = None, progress: Progress | None = None) -> int:
        """Hands the Redis backlog back to the broker, and returns the count."""
        names = [self.queue(queue).name] if queue else [each.name for each in self.queues()]
        for worker in reports.workers(self._store):
            if worker.backlog == "redis" and set(worker.queues) & set(names):
                raise TenancyError(
                    f"The worker {worker.hostname} would adopt the tasks again. Stop the workers that use the"
                    " Redis backlog first."
                )
        released = sum(Commands(self.app).evict("queue", name, "release", progress) for name in names)
        if self._extension.backlog.in_broker and not released:
            raise TenancyError("There is nothing to release: with this backlog, tasks already wait in the broker.")
        return released

    # Slot processors

    def _processor(self, name: Any) -> SlotProcessor:
        processors = processors_of(self.app)
        return processors[choose("Slot processor", getattr(name, "name", name), processors, NotFound)]

    def slots(self) -> list[SlotInfo]:
        now = reports.now(self._store)
        return [_slot_info(each, slots.read(self._store, name), now) for name, each in processors_of(self.app).items()]

    def pause_slots(self, name: Any) -> None:
        slots.set_paused(self._store, self._processor(name).name, True)

    def resume_slots(self, name: Any) -> None:
        slots.set_paused(self._store, self._processor(name).name, False)

    def reset_slots(self, name: Any) -> None:
        """The processor starts again from slot 0 at its next tick, even if it had finished."""
        slots.reset(self._store, self._processor(name).name)

    def retry_slots(self, name: Any, index: int | None = None) -> int:
        """Has the next tick try one failed slot again, or all of them. Returns how many."""
        name = self._processor(name).name
        progress = slots.read(self._store, name).progress
        failures = [each for each in (progress.failed if progress else ()) if index in (None, each.index)]
        if failures:
            slots.ask_to_retry(self._store, name, failures)
        elif index is not None:
            raise NotFound(f"Slot {index} of {name} has not failed.")
        return len(failures)


def _slot_info(processor: SlotProcessor, state: slots.SlotState, now: int) -> SlotInfo:
    def shown(failures: list[Failure]) -> list[SlotFailure]:
        return [SlotFailure(each.index, each.cycle_number, each.tries, each.error) for each in failures]

    timetable = timetable_of(processor)
    progress = state.progress or SlotProgress(timetable.total, timetable.every, now)
    return SlotInfo(
        name=processor.name,
        index=progress.index,
        total=progress.total,
        cycle_number=progress.cycle_number,
        lag=0 if progress.finished or progress.passed else max(now - progress.due, 0) / 1000,
        processed=progress.processed,
        started=state.progress is not None,
        running=state.running,
        paused=state.paused,
        finished=progress.finished,
        retrying=shown(progress.retrying),
        failed=shown(progress.failed),
        last_tick=None if state.ticked is None else (now - state.ticked) / 1000,
    )
