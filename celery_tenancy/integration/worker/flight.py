"""A call to Redis whose reply the event loop does not wait for."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from ...store.link import Call
from .. import private

#: After this, the reply is waited for outright, and so under the socket's timeout.
OVERDUE_SECONDS = 5


class Flight:
    """One call at a time. While Redis works on it, the loop goes on with the pool and the broker."""

    def __init__(self, hub: Any, on_reply: Callable[[], None]) -> None:
        self._hub, self._on_reply = hub, on_reply
        self._take_reply: Callable[[], object] | None = None
        self._socket = -1
        #: The free slots that the call is to fill.
        self.slots = 0
        self.due_at = math.inf

    def __bool__(self) -> bool:
        return self._take_reply is not None

    def send(self, call: Call, slots: int, take_reply: Callable[[], object]) -> bool:
        """Returns False if the caller has to wait for the reply itself."""
        connection = call.send() if self._hub else None
        if connection is None:
            return False
        self._take_reply, self._socket = take_reply, private.socket_of(connection)
        self.slots, self.due_at = slots, time.monotonic() + OVERDUE_SECONDS
        self._hub.add_reader(self._socket, self._on_readable)
        return True

    def _on_readable(self) -> None:
        if self:
            self.due_at = 0
        self._on_reply()

    def land(self) -> None:
        take_reply, self._take_reply = self._take_reply, None
        if take_reply:
            self.slots, self.due_at = 0, math.inf
            self._hub.remove_reader(self._socket)
            take_reply()
