"""Publishing a message again, as it is, and knowing that the broker has it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from ..app.queues import Queues
from ..compat import private

# The broker sets these on delivery. Sent back, they would pile up from one round to the next.
_BROKERS_HEADERS = ("x-death", "x-delivery-count", "x-acquired-count", "x-first-death-", "x-last-death-")
_KEPT_PROPERTIES: tuple[str, ...] = (
    "correlation_id",
    "reply_to",
    "priority",
    "delivery_mode",
    "message_id",
    "app_id",
    "type",
)
# The order that an SQS FIFO queue keeps, and the share that a fair queue gives.
_KEPT_PROPERTIES += ("MessageGroupId",)


class Undeclared(list[Any]):
    """What a publish declares. kombu would copy each entity twice, only to find that it has declared it already.

    It is read anew for each try, since a connection that is opened again has to declare everything again.
    """

    def __init__(self, entities: Iterable[Any], producer: Any) -> None:
        super().__init__(entities)
        self._producer = producer

    def __iter__(self) -> Iterator[Any]:
        declared = self._producer.connection.declared_entities
        return (each for each in self.copy() if not (each.can_cache_declaration and hash(each) in declared))


class Publisher(contextlib.AbstractContextManager["Publisher"]):
    """Has a connection of its own, opened on first use, on which a publish waits for the broker's confirm."""

    def __init__(self, app: Any, queues: Queues) -> None:
        self._app, self._queues = app, queues
        self._connection: Any = None

    @contextlib.contextmanager
    def channel(self) -> Iterator[Any]:
        if self._connection is None:
            options = {"confirm_publish": True, "max_retries": 1}
            self._connection = self._app.connection_for_write(transport_options=options)
        try:
            with private.library_errors(self._connection):
                yield self._connection.default_channel
        except BaseException:
            self.close()
            raise

    def publish(self, message: Any, queue: str, **changed_headers: Any) -> None:
        # kombu has decompressed the body.
        headers = {
            name: value
            for name, value in {**message.headers, **changed_headers}.items()
            if name != "compression" and not name.startswith(_BROKERS_HEADERS)
        }
        properties = {name: message.properties[name] for name in _KEPT_PROPERTIES if name in message.properties}
        with self.channel() as channel:
            self._app.amqp.Producer(channel, auto_declare=False).publish(
                message.body,
                **self._queues.address(queue, message.delivery_info.get("routing_key")),
                content_type=message.content_type,
                content_encoding=message.content_encoding,
                headers=headers,
                **{"delivery_mode": 2, **properties},
            )

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(*connection.connection_errors, *connection.channel_errors):
                connection.release()

    def __exit__(self, *_: object) -> None:
        self.close()
