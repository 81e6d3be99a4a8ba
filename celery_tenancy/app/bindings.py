"""Which of an app's queues a message reaches, as far as the app's own declarations tell."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from kombu.transport.virtual.exchange import TopicExchange

_topics: Any = TopicExchange(None)


def _takes(binding: Any, exchange: str, key: str) -> bool:
    if binding.exchange is None or binding.exchange.name != exchange:
        return False
    if binding.exchange.type == "topic":
        return bool(
            _topics.lookup([_topics.prepare_bind("", exchange, binding.routing_key, None)], exchange, key, None)
        )
    return bool(binding.exchange.type != "direct" or binding.routing_key == key)


def bound_queues(queues: Iterable[Any], exchange: Any, key: str | None) -> list[str]:
    exchange = getattr(exchange, "name", exchange)
    if not exchange:
        return [queue.name for queue in queues if queue.name == key]
    return [
        queue.name for queue in queues if any(_takes(each, exchange, key or "") for each in (queue, *queue.bindings))
    ]


def destination(queues: Mapping[str, Any], queue: Any, route: Mapping[str, Any]) -> tuple[str, bool]:
    """The queue that a route through an exchange most likely ends in, or "", and whether it ends there alone."""
    exchange, key = route.get("exchange"), route.get("routing_key")
    if queue is not None and queue.exchange is not None:
        if exchange is None:
            exchange, key = queue.exchange, key or queue.routing_key
        is_own = queue.exchange.type in ("direct", "topic") and key == queue.routing_key
        if is_own and bound_queues([queue], exchange, key):
            return queue.name, set(bound_queues(queues.values(), exchange, key)) <= {queue.name}
    return next(iter(bound_queues(queues.values(), exchange, key)), ""), False
