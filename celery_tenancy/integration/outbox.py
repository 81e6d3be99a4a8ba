"""Delivering sends: one at a time, or a whole group at once."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from kombu.exceptions import OperationalError

from .. import signals
from ..rules.errors import EnqueueRefused
from ..store import backlog
from ..store.backlog import Job, Placement
from ..store.link import ONCE_MORE, endlessly
from . import private
from .context import current_attempt
from .filing import JOB
from .outages import insist, is_concluding
from .runtime import Runtime

#: A group whose generator takes this long over a member is sent as it comes, as Celery sends it.
SLOW_GENERATOR = 0.5

#: Set while the worker's main process sends on a task's behalf.
on_behalf_of_task: ContextVar[bool] = ContextVar("on_behalf_of_task", default=False)


@dataclass(slots=True)
class Parcel:
    """A job for the store, a call of ``Producer.publish``, or both."""

    job: Job | None
    body: Any = None
    publish: dict[str, Any] | None = None
    retry_policy: dict[str, Any] | None = None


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


def _is_new_work(runtime: Runtime) -> bool:
    """What a running task sends was accepted along with that task."""
    running = runtime.app.current_worker_task
    return not on_behalf_of_task.get() and (running is None or running.request.is_eager)


def _store(runtime: Runtime, parcels: list[Parcel], guarded: bool) -> list[Placement]:
    jobs = [parcel.job for parcel in parcels if parcel.job]
    if not jobs:
        return []

    def patience() -> Iterable[float]:
        return endlessly() if is_concluding() else _pauses(parcels[0].retry_policy)

    try:
        return backlog.enqueue(runtime.link, jobs, patience, guarded=guarded, broker=runtime.in_broker)
    except EnqueueRefused as refusal:
        task = private.registered_task(runtime.app, jobs[0].lane.task)
        signals.enqueue_refused.send(sender=task, tenant=refusal.tenant, exception=refusal)
        raise


def _publish(runtime: Runtime, body: Any, options: dict[str, Any], producer: Any) -> None:
    def publish() -> None:
        with runtime.app.producer_or_acquire(producer) as real, private.library_errors(real.connection):
            real.publish(body, **options)

    insist(publish) if is_concluding() else publish()


def deliver(runtime: Runtime, parcels: list[Parcel], producer: Any = None, *, accepted: bool = False) -> None:
    """Nothing is published unless every job is accepted."""
    placements = _store(runtime, parcels, not accepted and _is_new_work(runtime))
    placements.reverse()
    try:
        for parcel in parcels:
            if parcel.publish is None:
                continue
            if parcel.job:
                job, queue, tier = placements[-1]
                destination = runtime.queue(runtime.settings.tier_queue(queue, tier))
                parcel.publish.update(exchange="", routing_key=destination.name, declare=[destination])
                parcel.publish["headers"][JOB] = job
            _publish(runtime, parcel.body, parcel.publish, producer)
            if parcel.job:
                placements.pop()
    finally:
        if placements:
            with contextlib.suppress(OperationalError):
                unpublished = [placement.job for placement in placements]
                backlog.enqueue(runtime.link, (), lambda: ONCE_MORE, guarded=False, broker=True, dropped=unpublished)
    attempt = current_attempt.get()
    if attempt and attempt.handing_over:
        attempt.successor = attempt.handing_over


class Batch:
    """The sends of one group or chord, held until its last member is made."""

    def __init__(self, since: float) -> None:
        self._parcels: dict[Runtime, list[Parcel]] = {}
        self._last_added = since
        self._accepted = False

    def add(self, runtime: Runtime, parcel: Parcel) -> None:
        self._parcels.setdefault(runtime, []).append(parcel)
        if time.monotonic() - self._last_added > SLOW_GENERATOR and not runtime.settings.has_send_guards:
            self.flush()
        self._last_added = time.monotonic()

    def flush(self) -> None:
        parcels, self._parcels = self._parcels, {}
        for runtime, some in parcels.items():
            deliver(runtime, some, accepted=self._accepted)
            self._accepted = self._accepted or any(parcel.job for parcel in some)


current_batch: ContextVar[Batch | None] = ContextVar("current_batch", default=None)


@contextlib.contextmanager
def batched(since: float) -> Iterator[None]:
    if current_batch.get():
        yield
        return
    batch = Batch(since)
    token = current_batch.set(batch)
    try:
        yield
    finally:
        current_batch.reset(token)
    batch.flush()
