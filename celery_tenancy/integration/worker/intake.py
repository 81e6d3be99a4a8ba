"""The worker's dealings with the broker: tier queues, acknowledgements and re-publishing."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from kombu.common import ignore_errors

from .. import private
from ..publisher import Publisher

if TYPE_CHECKING:
    from .node import Node

logger = logging.getLogger(__name__)


class Intake:
    def __init__(self, node: Node) -> None:
        self._node, self._consumer, self._runtime = node, node.consumer, node.runtime
        self._publisher = Publisher(node.runtime)
        self._publishing = threading.RLock()
        self._consumers: dict[str, Any] = {}
        self._channels: list[Any] = []
        self._acks: deque[Any] = deque()
        self._handle: Any = None

    @property
    def prefetch(self) -> int:
        return self._node.dispatcher.occupancy.capacity * max(int(self._consumer.prefetch_multiplier or 4), 2)

    def follow(self, served: list[str]) -> None:
        """Consumes the tiers' queues of the queues that the worker serves, with either backlog."""
        runtime = self._runtime
        self._handle = self._consumer.create_task_handler()
        owned = {tier.queue for tier in runtime.settings.tiers.values()} if runtime.in_broker else set()
        wanted = {name for queue in served for name in runtime.tier_queues(queue) if name != queue or name in owned}
        for name in set(self._consumers) - wanted:
            ignore_errors(self._consumer, self._consumers.pop(name).cancel)
        for name in sorted(wanted - set(self._consumers)):
            # To take queues by weight, each needs a supply of its own. Mere adoption can share one channel.
            if runtime.in_broker or not self._channels:
                self._channels.append(self._consumer.connection.channel())
            consumer = self._consumers[name] = runtime.app.amqp.TaskConsumer(
                self._channels[-1],
                queues=[runtime.queue(name)],
                on_decode_error=self._consumer.on_decode_error,
                on_message=partial(self._on_message, name),
            )
            consumer.qos(prefetch_count=self.prefetch)
            consumer.consume()

    def _on_message(self, queue: str, message: Any) -> None:
        message.tenancy_queue = queue
        self._handle(message)

    def queue_of(self, message: Any) -> str:
        """The queue that a message came from, which AMQP does not say outright."""
        known = getattr(message, "tenancy_queue", None)
        if known:
            return str(known)
        queues, info = self._consumer.task_consumer.queues, message.delivery_info or {}
        key, exchange = info.get("routing_key"), info.get("exchange")
        return str(
            max(
                queues,
                key=lambda queue: (
                    not exchange and queue.name == key,
                    getattr(queue.exchange, "name", None) == exchange,
                    queue.routing_key == key,
                ),
            ).name
        )

    def get(self, queue: str, most: int) -> int:
        """Takes up to ``most`` messages past the prefetch, and returns how many."""
        for count in range(most):
            with self._publishing, self._publisher.channel() as channel:
                message = self._runtime.queue(queue)(channel).get(accept=self._node.accept)
            if message is None:
                return count
            self._on_message(queue, message)
        return most

    def is_empty(self, queue: str) -> bool:
        with Publisher(self._runtime) as publisher, publisher.channel() as channel:
            names = {queue, *self._runtime.tier_queues(queue)}
            return not any(self._runtime.queue(name)(channel).queue_declare().message_count for name in names)

    def publish(self, message: Any, queue: str, headers: dict[str, Any]) -> None:
        with self._publishing:
            self._publisher.publish(message, queue, **headers)

    def ack(self, message: Any) -> None:
        self._acks.append(message)
        self._node.dispatcher.call_soon(self._send_acks)

    def _send_acks(self) -> None:
        messages = [self._acks.popleft() for _ in range(len(self._acks))]
        for channel in {message.channel for message in messages}:
            own = {message for message in messages if message.channel is channel and not message.acknowledged}
            self._answer(partial(private.ack_together, channel, own))

    def reject(self, message: Any, *, requeue: bool) -> None:
        self._node.dispatcher.call_soon(partial(self._answer, partial(message.reject, requeue=requeue)))

    def _answer(self, answer: Callable[[], None]) -> None:
        try:
            with self._publishing:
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
        self._publisher.close()
