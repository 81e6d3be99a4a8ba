"""Adopting messages that reach a worker through the broker without a job: store, then acknowledge."""

from __future__ import annotations

from collections import deque
from functools import partial
from itertools import zip_longest
from typing import Any

from celery.worker.strategy import hybrid_to_proto2  # type: ignore[attr-defined]
from kombu import serialization

from ..compat import private
from ..model.tenants import INHERITED, TENANT, tenant_id
from ..sending.backlog import DEFAULT_PRIORITY, DEFERRED, JOB, LOWEST_PRIORITY, PRIORITY, Backlog, job_of, lane_of
from ..store.backlog import PAGE_JOBS, Job, Placement, enqueue
from ..store.connection import endlessly
from ..store.messages import Envelope
from .housekeeper import Housekeeper
from .intake import Intake
from .routine import Routine


def _upgrade_to_protocol_2(message: Any) -> None:
    body, message.headers, _, _ = hybrid_to_proto2(message, message.payload)
    serializer = serialization.registry.type_to_name[message.content_type]  # type: ignore[attr-defined]
    message.content_type, message.content_encoding, message.body = serialization.dumps(body, serializer)
    private.forget_payload(message)


def _given(message: Any, name: str) -> Any:
    # Celery without this package sends an option that it does not know as a property.
    return message.headers.get(name, message.properties.get(name))


def _priority(message: Any) -> int | None:
    priority = message.headers.get(PRIORITY, message.properties.get("priority") or None)
    return None if priority is None else max(min(int(priority), LOWEST_PRIORITY), 0)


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
        self.receive(message)

    def receive(self, message: Any) -> None:
        self._messages.append(message)
        self.routine.poke()

    def placed(self, message: Any, placement: Placement | None) -> None:
        self.intake.ack(message)

    def _describe(self, message: Any) -> Job:
        backlog, headers, (args, kwargs, _) = self.backlog, message.headers, message.payload
        task, in_redis = backlog.app.tasks[headers["task"]], not backlog.in_broker
        named, inherited = _given(message, TENANT), _given(message, INHERITED)
        named = None if named is None else tenant_id(named, "The tenant header")
        tenant = task._tenancy.tenant(args, kwargs, named, tenant_id(inherited) if inherited else None)
        if tenant:
            headers[TENANT] = tenant
        priority, queue = _priority(message), backlog.queues.base(message.tenancy_queue)
        lane, costs = lane_of(
            task._tenancy,
            args,
            kwargs,
            tenant,
            tiers=backlog.tiers,
            queue=message.tenancy_queue if in_redis and message.tenancy_queue in self.intake.served else queue,
            # A released or retried task stays in the queue that it was sent to.
            routable=in_redis and queue == backlog.queues.default and not headers.get("retries"),
            priority=priority if in_redis and priority is not None else DEFAULT_PRIORITY,
        )
        own = {name: value for name, value in headers.items() if name not in (JOB, DEFERRED, "compression")}
        own["eta"] = headers.get(DEFERRED, headers.get("eta")) or None
        job = job_of(task, own, lane, costs)
        job.follows = headers.get(JOB)
        if in_redis:
            properties = {name: message.properties.get(name) for name in ("correlation_id", "reply_to")}
            properties["priority"] = priority
            job.message = Envelope(own, properties, message.content_type, message.content_encoding, message.body).pack()
        return job

    def _adopt_page(self) -> float | None:
        messages: list[Any] = []
        jobs: list[Job] = []
        while self._messages and len(jobs) < PAGE_JOBS:
            message = self._messages.popleft()
            try:
                jobs.append(self._describe(message))
                messages.append(message)
            except Exception as error:
                self.housekeeper.conclude(message, error)
                self.housekeeper.add(partial(self.intake.ack, message))
        if jobs:
            dropped = [message.headers[JOB] for message in messages if JOB in message.headers]
            try:
                placements = enqueue(
                    self.backlog.store, jobs, endlessly, guarded=False, broker=self.backlog.in_broker, dropped=dropped
                )
            except BaseException:
                self._messages.extendleft(reversed(messages))
                raise
            for message, placement in zip_longest(messages, placements):
                self.placed(message, placement)
        return 0 if self._messages else None
