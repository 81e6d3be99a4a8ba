"""Adopting messages that reach a worker through the broker without a job: store, then acknowledge."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.worker.strategy import hybrid_to_proto2  # type: ignore[attr-defined]
from kombu import serialization

from ...rules.tenants import tenant_id
from ...store import backlog
from ...store.backlog import Job
from ...store.link import endlessly
from ...store.messages import Envelope
from .. import private
from ..context import INHERITED, TENANT
from ..filing import DEFAULT_PRIORITY, DEFERRED, JOB, LOWEST_PRIORITY, PRIORITY, job_of, lane_of
from .chores import Chore
from .holding import Delivery

if TYPE_CHECKING:
    from .node import Node


def upgrade_to_protocol_2(message: Any) -> None:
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

    def __init__(self, node: Node) -> None:
        self._node, self._runtime = node, node.runtime
        self._deliveries: deque[Delivery] = deque()
        self.chore = Chore("Adoption", self._adopt_page)

    def add(self, delivery: Delivery) -> None:
        self._deliveries.append(delivery)
        self.chore.poke()

    def _describe(self, delivery: Delivery) -> Job:
        runtime, message = self._runtime, delivery.message
        headers, (args, kwargs, _) = message.headers, message.payload
        task = self._node.tasks[headers["task"]]
        named, inherited = _given(message, TENANT), _given(message, INHERITED)
        named = None if named is None else tenant_id(named, "The tenant header")
        tenant = task.plan.tenant(args, kwargs, named, tenant_id(inherited) if inherited else None)
        if tenant:
            headers[TENANT] = tenant
        priority, queue = _priority(message), runtime.settings.base_queue(delivery.queue)
        lane, costs = lane_of(
            task,
            args,
            kwargs,
            tenant,
            queue=queue if runtime.in_broker or delivery.queue not in self._node.queues else delivery.queue,
            # A released or retried task stays in the queue that it was sent to.
            routable=queue == runtime.default_queue and not headers.get("retries") and not runtime.in_broker,
            priority=DEFAULT_PRIORITY if priority is None or runtime.in_broker else priority,
        )
        own = {name: value for name, value in headers.items() if name not in (JOB, DEFERRED, "compression")}
        own["eta"] = headers.get(DEFERRED, headers.get("eta")) or None
        job = job_of(task, own, lane, costs)
        if not runtime.in_broker:
            properties = {name: message.properties.get(name) for name in ("correlation_id", "reply_to")}
            properties["priority"] = priority
            job.message = Envelope(own, properties, message.content_type, message.content_encoding, message.body).pack()
        return job

    def _adopt_page(self) -> float | None:
        node = self._node
        adopted: list[tuple[Delivery, Job]] = []
        while self._deliveries and len(adopted) < backlog.PAGE_JOBS:
            delivery = self._deliveries.popleft()
            try:
                adopted.append((delivery, self._describe(delivery)))
            except Exception as error:
                node.fail(delivery.message, error, then=partial(node.intake.ack, delivery.message))
        if adopted:
            try:
                self._store(adopted)
            except BaseException:
                self._deliveries.extendleft(delivery for delivery, _ in reversed(adopted))
                raise
        return 0 if self._deliveries else None

    def _store(self, adopted: list[tuple[Delivery, Job]]) -> None:
        runtime = self._runtime
        placements = backlog.enqueue(
            runtime.link,
            [job for _, job in adopted],
            endlessly,
            guarded=False,
            broker=runtime.in_broker,
            dropped=[delivery.job for delivery, _ in adopted if delivery.job],
        )
        for index, (delivery, _) in enumerate(adopted):
            if runtime.in_broker:
                delivery.job = delivery.message.headers[JOB] = placements[index].job
                self._node.broker_source.receive(delivery)
            else:
                self._node.intake.ack(delivery.message)
