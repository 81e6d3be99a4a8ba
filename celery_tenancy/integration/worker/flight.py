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

    def __init__(self, hub: Any, on_reply: Callable[[], None], *, waits: bool) -> None:
        """``waits`` is for a pool that runs tasks on the loop itself, where one could hold up a reply for long."""
        self._hub, self._on_reply, self._waits = hub, on_reply, waits
        self._take_reply: Callable[[], object] | None = None
        self._socket = -1
        #: The free slots that the call is to fill.
        self.slots = 0
        self.due_at = math.inf

    def __bool__(self) -> bool:
        return self._take_reply is not None

    def send(self, call: Call, slots: int, take_reply: Callable[[], object]) -> None:
        connection = None if self._waits else call.send()
        if connection is None:
            take_reply()
            return
        # With no event loop to watch the socket, the dispatcher's next round waits for the reply.
        self._take_reply, self.slots, self.due_at = take_reply, slots, 0
        if self._hub:
            self._socket, self.due_at = private.socket_of(connection), time.monotonic() + OVERDUE_SECONDS
            self._hub.add_reader(self._socket, self._on_readable)

    def _on_readable(self) -> None:
        if self:
            self.due_at = 0
        self._on_reply()

    def land(self) -> None:
        take_reply, self._take_reply = self._take_reply, None
        if take_reply:
            self.slots, self.due_at = 0, math.inf
            if self._hub:
                self._hub.remove_reader(self._socket)
            take_reply()
