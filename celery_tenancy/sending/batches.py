"""Sending a group or chord whole."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar

from .backlog import Backlog, Send

#: A group whose generator takes this long over a member is sent as it comes, as Celery sends it.
SLOW_GENERATOR = 0.5


class Batch:
    """The sends of one group or chord, held until its last member is made."""

    def __init__(self, since: float, may_stream: bool) -> None:
        self._sends: dict[Backlog, list[Send]] = {}
        self._last_added, self._may_stream = since, may_stream
        self._accepted = False

    def add(self, backlog: Backlog, send: Send) -> None:
        self._sends.setdefault(backlog, []).append(send)
        if time.monotonic() - self._last_added > SLOW_GENERATOR and self._may_stream:
            self.flush()
        self._last_added = time.monotonic()

    def flush(self) -> None:
        sends, self._sends = self._sends, {}
        for backlog, some in sends.items():
            backlog.deliver(some, accepted=self._accepted)
            self._accepted = self._accepted or any(send.job for send in some)


current_batch: ContextVar[Batch | None] = ContextVar("current_batch", default=None)


@contextlib.contextmanager
def batched(since: float, may_stream: bool) -> Iterator[None]:
    if current_batch.get():
        yield
        return
    batch = Batch(since, may_stream)
    token = current_batch.set(batch)
    try:
        yield
    finally:
        current_batch.reset(token)
    batch.flush()
