"""What the package adds to a worker's connection to the broker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kombu.transport import virtual

from ..compat import private


def deliver(original: Callable[..., Any], _consumer: Any, raw: dict[str, Any], queue: str) -> Any:
    """A message does not say which queue it came from, and several may be bound to its routing key."""
    raw[private.CAME_FROM] = queue
    return original(raw, queue)


def is_virtual(consumer: Any) -> bool:
    return isinstance(consumer.connection.transport, virtual.Transport)
