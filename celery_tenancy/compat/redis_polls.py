"""The ``BRPOP`` that kombu's Redis transport has under way. ``tests/worker/test_solo.py`` exercises this."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from queue import Empty
from typing import Any

from kombu.transport.redis import SentinelTransport, Transport


def has_polls(transport: Any) -> bool:
    return type(transport) in (Transport, SentinelTransport)


def secure_replies(transport: Any, on_loop: Callable[[Callable[[], object]], object]) -> None:
    """Lists as unacknowledged each message that waits in a socket, and leaves its delivery to the loop.

    The loop must be kept out of the transport meanwhile.
    """
    deliver = transport._deliver

    def secure(channel: Any, raw: dict[str, Any], queue: str) -> None:
        on_loop(partial(deliver, raw, queue))
        message = channel.Message(raw, channel=channel)
        channel.qos.append(message, message.delivery_tag)

    try:
        for channel in list(transport.cycle._channels):
            if channel._in_poll and channel.qos.can_consume() and channel._in_poll.can_read(timeout=0):
                # The loop may have seen the reply too, and would wait for ever to read it.
                channel.handlers["BRPOP"] = partial(_read_if_asked, channel)
                transport._deliver = partial(secure, channel)
                with contextlib.suppress(Empty):
                    channel._brpop_read()
    finally:
        transport._deliver = deliver


def _read_if_asked(channel: Any) -> None:
    if channel._in_poll:
        channel._brpop_read()
