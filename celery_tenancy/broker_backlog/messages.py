"""Where the handling of a message differs from the Redis backlog's, because the broker keeps it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from kombu.serialization import prepare_accept_content

from ..app.queues import Queues
from ..control.results import Revoked
from ..model.errors import ConfigurationError
from ..model.outcomes import Cancelled, Died, Failed, Outcome, Postponed, Requeued, Returned
from ..sending.backlog import JOB, Backlog
from ..sending.publisher import Publisher
from ..store.backlog import Placement, enqueue
from ..store.retries import ONCE_MORE
from ..tasks.base import AbortableTask, own_tasks
from ..worker.adoption import Adoption
from ..worker.attempts import AttemptHandle
from ..worker.housekeeper import Housekeeper
from ..worker.intake import Intake


class BrokerAdoption(Adoption):
    """A message that has a job, or has just been given one, goes on to ``offer``."""

    def __init__(self, backlog: Backlog, intake: Intake, housekeeper: Housekeeper, offer: Callable[[Any], None]):
        super().__init__(backlog, intake, housekeeper)
        self._offer, self.file_again = offer, super().receive
        for name, task in own_tasks(backlog.app).items():
            if task.max_deliveries not in (1, AbortableTask.max_deliveries):
                raise ConfigurationError(
                    f"{name}: max_deliveries needs the Redis backlog. In the broker's, acks_late decides."
                )
            if task.max_deliveries == 1 and task.acks_late:
                raise ConfigurationError(f"{name}: in the broker backlog, max_deliveries=1 needs acks_late=False.")

    def receive(self, message: Any) -> None:
        # A dead letter that has found its way back is new work. Its job has ended.
        self._offer(message) if JOB in message.headers and "x-death" not in message.headers else self.file_again(
            message
        )

    def keep_in_redis(self, message: Any) -> None:
        """For a message that the broker will not take back. Every worker takes tasks from Redis too."""
        job, dropped = self.describe(message, in_redis=True), [message.headers[JOB]]
        enqueue(self.backlog.store, [job], lambda: ONCE_MORE, guarded=False, broker=False, dropped=dropped)

    def placed(self, message: Any, placement: Placement | None) -> None:
        message.headers[JOB] = placement and placement.job
        self._offer(message)


class BrokerAttempt(AttemptHandle):
    conclude: Callable[[Exception], None]
    send_again: Callable[[], None]

    def on_death(self, info: Any) -> None:
        """Celery's acks_late decides what follows."""
        with contextlib.suppress(MemoryError):
            self.request.on_failure(info)
        task = self.request.task
        self.end(Died() if task.acks_late and task.reject_on_worker_lost else Failed("WorkerLostError"))

    def after_settling(self, outcome: Outcome) -> Callable[[], None] | None:
        if isinstance(outcome, Cancelled):
            return partial(self.conclude, Revoked(terminated=outcome.terminated, signum=outcome.signum))
        # With acks_late, the broker itself brings back a task that raised Reject.
        is_requeued = self.request.task.acks_late and self.request.acknowledged
        return self.send_again if isinstance(outcome, (Returned, Requeued, Postponed)) and not is_requeued else None


class SideChannel:
    """A connection beside the consumer's, to publish on and to take messages past the prefetch."""

    def __init__(self, app: Any, queues: Queues, intake: Intake) -> None:
        self._app, self._queues, self._intake = app, queues, intake
        self._publisher, self._accept = Publisher(app, queues), prepare_accept_content(app.conf.accept_content)
        self.close = self._publisher.close

    def get(self, queue: str, most: int) -> int:
        """Takes up to ``most`` messages past the prefetch, and returns how many."""
        for count in range(most):
            with self._intake.lock, self._publisher.channel() as channel:
                message = self._queues.declaration(queue)(channel).get(accept=self._accept)
            if message is None:
                return count
            self._intake.on_message(queue, message)
        return most

    def is_empty(self, queue: str) -> bool:
        with Publisher(self._app, self._queues) as publisher, publisher.channel() as channel:
            names = {queue, *self._queues.for_tiers(queue)}
            return not any(self._queues.declaration(name)(channel).queue_declare().message_count for name in names)

    def publish(self, message: Any, queue: str, headers: dict[str, Any]) -> None:
        with self._intake.lock:
            self._publisher.publish(message, queue, **headers)
