"""Sending to the broker backlog: a record in Redis, and then the message in its tier's queue."""

from __future__ import annotations

import contextlib
from typing import Any

from kombu.exceptions import OperationalError

from ..sending.backlog import JOB, Backlog, Send, job_of, lane_of
from ..store.backlog import Placement, enqueue
from ..store.connection import ONCE_MORE
from ..tasks.base import AbortableTask


class BrokerBacklog(Backlog):
    in_broker = True

    def prepare(
        self, task: AbortableTask, tenant: str | None, queue: str, routable: bool, body: Any, options: dict[str, Any]
    ) -> Send:
        lane = lane_of(
            task._tenancy, body[0], body[1], tenant, tiers=self.tiers, queue=self.queues.base(queue), routable=routable
        )
        policy = options["retry_policy"] if options["retry"] else None
        return Send(job_of(task, options["headers"], *lane), body, options, policy)

    def publish_all(self, sends: list[Send], placements: list[Placement], producer: Any) -> None:
        placements.reverse()
        try:
            for send in sends:
                options = send.publish or {}
                if send.job:
                    job, queue, tier = placements[-1]
                    destination = self.queues.declaration(self.queues.for_tier(queue, tier))
                    options.update(exchange="", routing_key=destination.name, declare=[destination])
                    options["headers"][JOB] = job
                self.publish(send.body, options, producer)
                if send.job:
                    placements.pop()
        finally:
            if placements:
                with contextlib.suppress(OperationalError):
                    unpublished = [placement.job for placement in placements]
                    enqueue(self.store, (), lambda: ONCE_MORE, guarded=False, broker=True, dropped=unpublished)
