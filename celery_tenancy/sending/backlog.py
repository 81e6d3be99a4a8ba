"""From a Celery message to a job in the Redis backlog. The broker backlog overrides ``prepare`` and ``publish_all``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celery.utils.time import maybe_make_aware
from kombu import compression, serialization
from kombu.utils.functional import maybe_list

from .. import signals
from ..app.extension import extension_of
from ..app.queues import Queues
from ..app.tiers import Tiers
from ..compat import private
from ..model.errors import EnqueueRefused, InvalidTask
from ..model.plans import Plan
from ..model.tenants import is_encodable
from ..model.text import brief, flag
from ..store import bodies
from ..store.backlog import JOB_OVERHEAD, Job, LaneSpec, Placement, check_guards, enqueue, stamp_mark
from ..store.connection import Store
from ..store.messages import Envelope, as_protocol_2
from ..store.retries import ONCE_MORE, endlessly, insist
from ..tasks.attempt import current_attempt, is_concluding
from ..tasks.base import AbortableTask
from .publisher import Undeclared

#: The header that ties a message in the broker to its job.
JOB = "tenancy_job"
#: The header of a message that a limit sent back. It holds the eta that the sender gave, or "".
DEFERRED = "tenancy_deferred"
#: The header of a task that may have run before. The broker takes a message that is published again for a new one.
REDELIVERED = "tenancy_redelivered"

LONGEST_TASK_ID = 1024
_NOT_PROPERTIES = frozenset(
    {"exchange", "routing_key", "serializer", "compression", "retry", "retry_policy", "declare", "headers", "timeout"}
    | {"confirm_timeout", "expiration", "redelivered", "delivery_mode"}
)

#: Set while the worker's main process sends on a task's behalf.
on_behalf_of_task: ContextVar[bool] = ContextVar("on_behalf_of_task", default=False)


def timestamp(what: str, moment: Any) -> float | None:
    if moment is None:
        return None
    try:
        return maybe_make_aware(datetime.fromisoformat(moment.replace("Z", "+00:00"))).timestamp()
    except (AttributeError, OverflowError, ValueError) as error:
        raise InvalidTask(f"{what} is not a date and time: {brief(moment)}") from error


def checked_priority(priority: Any) -> int:
    try:
        return int(priority or 0)
    except (TypeError, ValueError, OverflowError):
        raise InvalidTask(f"priority must be a whole number, not {brief(priority)}.") from None


def rank_of(app: Any, priority: Any, queue: str | None = None) -> int:
    """The lane's priority for a message's. One that is no number counts as none, as it does for kombu."""
    queues = extension_of(app).queues
    try:
        return queues.rank(checked_priority(priority), queue or queues.default)
    except InvalidTask:
        return 0


def stamp_marks(stamps: Mapping[str, Any]) -> list[str]:
    return [stamp_mark(header, value) for header, values in stamps.items() for value in maybe_list(values) or ()]


def lane_of(
    plan: Plan,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tenant: str | None,
    *,
    tiers: Tiers | None,
    queue: str,
    routable: bool = False,
    priority: int = 0,
) -> tuple[LaneSpec, list[float]]:
    """The lane of one call, and its costs."""
    groups = plan.groups(args, kwargs, tenant) if plan.grouped else False
    costs = plan.costs(args, kwargs) if plan.priced else []
    owner = str(tenant) if tenant and plan.has_tenant else ""
    tier, resolved_at = tiers.for_send(owner) if owner and tiers else (None, 0)
    return LaneSpec(
        plan.task, owner, tier or False, queue, routable, priority, plan.shape or False, groups, resolved_at
    ), costs


def job_of(task: AbortableTask, headers: Mapping[str, Any], lane: LaneSpec, costs: list[float]) -> Job:
    task_id, stamps = str(headers["id"]), headers.get("stamps")
    if len(task_id) > LONGEST_TASK_ID or not is_encodable(task_id):
        raise InvalidTask(f"A task's id must be text of at most {LONGEST_TASK_ID} characters, not {brief(task_id)}")
    return Job(
        lane,
        task_id,
        task.max_deliveries,
        costs,
        stamp_marks(stamps) if stamps else [],
        bool(headers.get("retries")),
        timestamp("eta", headers.get("eta")),
        timestamp("expires", headers.get("expires")),
    )


@dataclass(slots=True)
class Send:
    """A job for the store, a call of ``Producer.publish``, or both."""

    job: Job | None
    body: Any = None
    publish: dict[str, Any] | None = None
    retry_policy: dict[str, Any] | None = None
    #: What the guards have yet to allow: the job, or an outline of the one that a worker will make.
    check: Job | None = None
    #: A full Redis may refuse it, even if the guards allowed it before it had a message.
    is_new: bool = False


def _pauses(policy: dict[str, Any] | None) -> Iterator[float]:
    """Celery's ``task_publish_retry_policy``."""
    yield from ONCE_MORE
    if policy is not None:
        most, tries = policy.get("max_retries"), 1
        while most is None or tries < most:
            yield min(
                policy.get("interval_start", 0) + tries * policy.get("interval_step", 0.2),
                policy.get("interval_max", 1),
            )
            tries += 1


class Backlog:
    #: Whether the broker holds the messages.
    in_broker = False

    def __init__(self, app: Any, store: Store, tiers: Tiers, queues: Queues) -> None:
        self.app, self.store, self.tiers, self.queues = app, store, tiers, queues

    def is_guarded(self, guard: Any) -> bool:
        """``guard`` is the call's option. What a running task sends was accepted along with that task."""
        if on_behalf_of_task.get() or is_concluding():
            return False
        if guard is not None:
            return guard if isinstance(guard, bool) else flag("guard", guard)
        running = self.app.current_worker_task
        return running is None or bool(running.request.is_eager)

    def outline(
        self, task: AbortableTask, args: Any, kwargs: Any, tenant: str | None, queue: str, routable: bool
    ) -> Job:
        """As much of a call's job as the guards need."""
        queue = self.queues.base(queue) if self.in_broker else queue
        lane = lane_of(task._tenancy, args, kwargs, tenant, tiers=self.tiers, queue=queue, routable=routable)
        return job_of(task, {"id": ""}, *lane)

    def prepare(
        self, task: AbortableTask, tenant: str | None, queue: str, routable: bool, body: Any, options: dict[str, Any]
    ) -> Send:
        """Takes the arguments of a ``Producer.publish`` that Celery meant to make."""
        body, headers = as_protocol_2(body, options["headers"])
        given = options.get("priority")
        priority = self.queues.rank(checked_priority(given), queue) if given else 0
        lane = lane_of(
            task._tenancy, body[0], body[1], tenant, tiers=self.tiers, queue=queue, routable=routable, priority=priority
        )
        job = job_of(task, headers, *lane)
        data: bytes | str
        content_type, encoding, data = serialization.dumps(body, options["serializer"])
        if options["compression"]:
            data, headers["compression"] = compression.compress(data, options["compression"])
        properties = {key: value for key, value in options.items() if value is not None and key not in _NOT_PROPERTIES}
        job.message = Envelope(headers, properties, content_type, encoding, data).pack()
        return Send(job)

    def check(self, jobs: list[Job], retry_policy: dict[str, Any] | None, pending: int = 0) -> None:
        """Asks the guards, and spends the enqueue limit, without storing the jobs."""
        self._ask(check_guards, jobs, retry_policy, pending=pending)

    def deliver(self, sends: list[Send], producer: Any = None, *, accepted: bool = False) -> None:
        """Nothing is published unless every job is accepted."""
        jobs, checks, in_one_step, needs_room = [], [], True, False
        for send in sends:
            job, check = send.job, None if accepted else send.check
            if job:
                jobs.append(job)
            if check:
                checks.append(check)
            in_one_step = in_one_step and check is job
            needs_room = needs_room or (send.is_new and check is None)
        policy = sends[0].retry_policy
        if checks and not in_one_step:
            self.check(checks, policy)
        if needs_room:
            bodies.check_room(self.store, sum(len(job.message) + JOB_OVERHEAD for job in jobs))
        attempt = current_attempt.get()
        if attempt and attempt.grant and attempt.handing_over == "retried":
            for job in jobs:
                job.follows = attempt.grant.job
        placements = self._ask(enqueue, jobs, policy, guarded=in_one_step, broker=self.in_broker) if jobs else []
        self.publish_all(sends, placements, producer)
        if attempt and attempt.handing_over:
            attempt.successor = attempt.handing_over

    def publish_all(self, sends: list[Send], placements: list[Placement], producer: Any) -> None:
        for send in sends:
            if send.publish:
                self.publish(send.body, send.publish, producer)

    def publish(self, body: Any, options: dict[str, Any], producer: Any) -> None:
        def publish() -> None:
            with self.app.producer_or_acquire(producer) as real, private.library_errors(real.connection):
                real.publish(body, **{**options, "declare": Undeclared(options.get("declare") or (), real)})

        insist(publish) if is_concluding() else publish()

    def _ask(self, call: Callable[..., Any], jobs: list[Job], retry_policy: dict[str, Any] | None, **how: int) -> Any:
        def patience() -> Iterable[float]:
            return endlessly() if is_concluding() else _pauses(retry_policy)

        try:
            return call(self.store, jobs, patience, **how)
        except EnqueueRefused as refusal:
            task = private.registered_task(self.app, jobs[0].lane.task)
            signals.enqueue_refused.send(sender=task, tenant=refusal.tenant, exception=refusal)
            raise
