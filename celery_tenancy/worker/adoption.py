"""Adopting messages that reach a worker through the broker without a job: store, then acknowledge."""

from __future__ import annotations

from collections import deque
from functools import partial
from itertools import zip_longest
from typing import Any

from kombu import serialization

from ..compat import private
from ..compat.schemas import SCHEMA, schema_tenant
from ..control.results import Revoked
from ..model.tenants import INHERITED, TENANT, tenant_id
from ..sending.backlog import DEFERRED, JOB, REDELIVERED, Backlog, job_of, lane_of, rank_of
from ..store.backlog import PAGE_JOBS, Job, Placement, enqueue
from ..store.messages import Envelope, as_protocol_2
from ..store.retries import endlessly
from ..tasks.base import ADDRESS
from .housekeeper import Housekeeper
from .intake import Intake
from .routine import Routine


def _upgrade_to_protocol_2(message: Any) -> None:
    body, message.headers = as_protocol_2(message.payload, message.headers)
    serializer = serialization.registry.type_to_name[message.content_type]  # type: ignore[attr-defined]
    message.content_type, message.content_encoding, message.body = serialization.dumps(body, serializer)
    private.forget_payload(message)


def _given(message: Any, name: str) -> Any:
    # Celery without this package sends an option that it does not know as a property.
    return message.headers.get(name, message.properties.get(name))


class Adoption:
    """It has a thread of its own, since the tier resolver may be slow."""

    def __init__(self, backlog: Backlog, intake: Intake, housekeeper: Housekeeper) -> None:
        self.backlog, self.intake, self.housekeeper = backlog, intake, housekeeper
        self._messages: deque[Any] = deque()
        self.routine = Routine("Adoption", self._adopt_page)

    def on_message(self, message: Any, body: Any, *_: object) -> None:
        """The strategy of our tasks. Celery reports a message that cannot be decoded."""
        if body is not None or isinstance(message.payload, dict):
            _upgrade_to_protocol_2(message)
        message.tenancy_queue = self.intake.queue_of(message)
        came, headers = message.delivery_info or {}, message.headers
        if came.get("exchange") and (JOB not in headers or "x-death" in headers):
            headers[ADDRESS] = [came["exchange"], came.get("routing_key")]
        self.receive(message)

    def receive(self, message: Any) -> None:
        self._messages.append(message)
        self.routine.poke()

    def placed(self, message: Any, placement: Placement | None) -> None:
        self.intake.ack(message)

    def _name_tenant(self, message: Any) -> str | None:
        headers, (args, kwargs, _) = message.headers, message.payload
        named, inherited = _given(message, TENANT), _given(message, INHERITED)
        named = None if named is None else tenant_id(named, "The tenant header")
        inherited = tenant_id(inherited) if inherited else None
        if SCHEMA in headers:
            inherited = schema_tenant(headers, inherited)
        tenant: str | None = self.backlog.app.tasks[headers["task"]]._tenancy.tenant(args, kwargs, named, inherited)
        if tenant:
            headers[TENANT] = tenant
        return tenant

    def describe(self, message: Any, *, in_redis: bool) -> Job:
        """The message's job, as yet with no tier."""
        backlog, headers, (args, kwargs, embedded) = self.backlog, message.headers, message.payload
        task, tenant = backlog.app.tasks[headers["task"]], self._name_tenant(message)
        priority, base = message.properties.get("priority"), backlog.queues.base(message.tenancy_queue)
        queue = message.tenancy_queue if in_redis and message.tenancy_queue in self.intake.served else base
        lane, costs = lane_of(
            task._tenancy,
            args,
            kwargs,
            tenant,
            tiers=None,
            queue=queue,
            # A released or retried task stays in the queue that it was sent to.
            routable=in_redis and base == backlog.queues.default and not headers.get("retries"),
            priority=rank_of(backlog.app, priority, queue) if in_redis else 0,
        )
        own = {
            name: value for name, value in headers.items() if name not in (JOB, DEFERRED, REDELIVERED, "compression")
        }
        own["eta"] = headers.get(DEFERRED, headers.get("eta")) or None
        job = job_of(task, own, lane, costs)
        job.follows = headers.get(JOB)
        # Its sender cannot be told of a survivor, so a task that a canvas may be waiting for is never merged.
        followers = dict(embedded or {})
        errbacks = followers.pop("errbacks", None)
        is_awaited = any(followers.values()) or headers.get("parent_id") or headers.get("group")
        job.key = task._tenancy.key(args, kwargs, lane.tenant, may_merge=not is_awaited, errbacks=errbacks)
        if in_redis:
            properties = {name: message.properties.get(name) for name in ("correlation_id", "reply_to")}
            properties["priority"] = priority
            job.message = Envelope(own, properties, message.content_type, message.content_encoding, message.body).pack()
        return job

    def _add_tiers(self, jobs: list[Job]) -> None:
        owned = [job for job in jobs if job.lane.tenant]
        answers = self.backlog.tiers.for_adoption([job.lane.tenant for job in owned])
        for job in owned:
            tier, resolved_at = answers[job.lane.tenant]
            job.lane = job.lane._replace(tier=tier or False, resolved_at=resolved_at)

    def _adopt_page(self) -> float | None:
        messages: list[Any] = []
        jobs: list[Job] = []
        while self._messages and len(jobs) < PAGE_JOBS:
            message = self._messages.popleft()
            try:
                jobs.append(self.describe(message, in_redis=not self.backlog.in_broker))
                messages.append(message)
            except Exception as error:
                self.housekeeper.conclude(message, error)
                self.housekeeper.add(partial(self.intake.ack, message))
        if jobs:
            dropped = [message.headers[JOB] for message in messages if JOB in message.headers]
            try:
                self._add_tiers(jobs)
                placements = enqueue(
                    self.backlog.store, jobs, endlessly, guarded=False, broker=self.backlog.in_broker, dropped=dropped
                )
            except BaseException:
                self._messages.extendleft(reversed(messages))
                raise
            for message, job in zip(messages, jobs, strict=True):
                if job.survivor not in (None, job.id):
                    self.housekeeper.conclude(message, Revoked())
            for message, placement in zip_longest(messages, placements):
                self.placed(message, placement)
        return 0 if self._messages else None
