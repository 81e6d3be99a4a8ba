"""Sending to the broker backlog: a record in Redis, and then the message in its tier's queue."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from kombu.exceptions import OperationalError

from ..sending.backlog import JOB, Backlog, Send, checked_priority, job_of, lane_of
from ..store.backlog import Placement, enqueue
from ..store.messages import as_protocol_2
from ..store.retries import ONCE_MORE
from ..tasks.base import AbortableTask


class BrokerBacklog(Backlog):
    in_broker = True

    def prepare(
        self, task: AbortableTask, tenant: str | None, queue: str, routable: bool, body: Any, options: dict[str, Any]
    ) -> Send:
        (args, kwargs, _), headers = as_protocol_2(body, options["headers"])
        checked_priority(options.get("priority"))
        base = self.queues.base(queue)
        lane = lane_of(task._tenancy, args, kwargs, tenant, tiers=self.tiers, queue=base, routable=routable)
        return Send(job_of(task, headers, *lane), body, options)

    @cached_property
    def _known_address(self) -> Callable[..., dict[str, Any]]:
        """Making kombu's queues anew would be a sixth of a send."""
        return lru_cache(1024)(lambda name, key, routed, _identity: self.queues.address(name, key, routed))

    def _address(self, options: dict[str, Any], queue: str, tier: str) -> dict[str, Any]:
        routed = next(iter(options["declare"] or ()), None)
        # A tier's own queue takes the place of the one that Celery chose.
        key = options["routing_key"] if routed is not None and self.queues.base(routed.name) == queue else queue
        # kombu takes two queues of one name for equal, whatever their options.
        return self._known_address(self.queues.for_tier(queue, tier), key, routed, id(routed))

    def publish_all(self, sends: list[Send], placements: list[Placement], producer: Any) -> None:
        placements.reverse()
        try:
            for send in sends:
                options = send.publish or {}
                if send.job:
                    job, queue, tier = placements[-1]
                    options.update(self._address(options, queue, tier))
                    options["headers"][JOB] = job
                self.publish(send.body, options, producer)
                if send.job:
                    placements.pop()
        finally:
            if placements:
                with contextlib.suppress(OperationalError):
                    unpublished = [placement.job for placement in placements]
                    enqueue(self.store, (), lambda: ONCE_MORE, guarded=False, broker=True, dropped=unpublished)
