"""The worker's dealings with the broker: tier queues and acknowledgements."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from kombu.common import ignore_errors

from ..app.bindings import bound_queues
from ..app.queues import Queues
from ..compat import private
from .dispatcher import Dispatcher

logger = logging.getLogger(__name__)


class Intake:
    def __init__(self, consumer: Any, queues: Queues, dispatcher: Dispatcher, *, by_weight: bool) -> None:
        """To take queues by weight, each needs a supply of its own. Mere adoption can share one channel."""
        self._consumer, self._queues, self._dispatcher, self._by_weight = consumer, queues, dispatcher, by_weight
        #: Guards the channels that are not the event loop's.
        self.lock = threading.RLock()
        self._consumers: dict[str, Any] = {}
        self._channels: list[Any] = []
        self._acks: deque[Any] = deque()
        self._handle: Any = None
        self.served: list[str] = []

    @property
    def prefetch(self) -> int:
        return self._dispatcher.occupancy.capacity * max(int(self._consumer.prefetch_multiplier or 4), 2)

    def follow(self, served: list[str]) -> None:
        """Consumes the tiers' queues of the queues that the worker serves, with either backlog."""
        self.served, self._handle = served, self._consumer.create_task_handler()
        owned = {tier.queue for tier in self._queues.tiers.values()} if self._by_weight else set()
        wanted = {name for queue in served for name in self._queues.for_tiers(queue) if name != queue or name in owned}
        if self._by_weight:
            self._queues.check_predefined(served)
        elif self._queues.are_costly:
            wanted = {name for name in wanted if private.sqs_has(self._consumer.task_consumer.channel, name)}
        for name in set(self._consumers) - wanted:
            ignore_errors(self._consumer, self._consumers.pop(name).cancel)
        for name in sorted(wanted - set(self._consumers)):
            if self._by_weight or not self._channels:
                self._channels.append(self._consumer.connection.channel())
            consumer = self._consumers[name] = self._consumer.app.amqp.TaskConsumer(
                self._channels[-1],
                queues=[self._queues.declaration(name)],
                on_decode_error=self._consumer.on_decode_error,
                on_message=partial(self.on_message, name),
            )
            consumer.qos(prefetch_count=self.prefetch)
            consumer.consume()

    def on_message(self, queue: str, message: Any) -> None:
        message.tenancy_queue = queue
        self._handle(message)

    def queue_of(self, message: Any) -> str:
        """The queue that a message came from. Where the transport does not tell, the bindings have to."""
        consumer, info = self._consumer.task_consumer, message.delivery_info or {}
        known = getattr(message, "tenancy_queue", None) or private.queue_of(consumer, message)
        bound = [known] if known else bound_queues(consumer.queues, info.get("exchange"), info.get("routing_key"))
        return str(bound[0] if bound else consumer.queues[0].name)

    def ack(self, message: Any) -> None:
        self._acks.append(message)
        self._dispatcher.call_soon(self._send_acks)

    def _send_acks(self) -> None:
        messages = [self._acks.popleft() for _ in range(len(self._acks))]
        for channel in {message.channel for message in messages}:
            own = {message for message in messages if message.channel is channel and not message.acknowledged}
            self._answer(partial(private.ack_together, channel, own))

    def reject(self, message: Any, *, requeue: bool) -> None:
        self._dispatcher.call_soon(partial(self._answer, partial(message.reject, requeue=requeue)))

    def _answer(self, answer: Callable[[], None]) -> None:
        try:
            with self.lock:
                answer()
        except Exception as error:
            logger.warning("Cannot answer the broker, so it delivers those messages again: %r", error)

    def stop(self) -> None:
        """Leaves the channels open, for tasks that are acknowledged late."""
        while self._consumers:
            ignore_errors(self._consumer, self._consumers.popitem()[1].cancel)

    def forget_channels(self) -> None:
        self._channels.clear()

    def close(self) -> None:
        while self._channels:
            ignore_errors(self._consumer, self._channels.pop().close)
