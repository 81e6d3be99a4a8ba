"""Sending a group or chord whole."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ..store.backlog import Job
from .backlog import Backlog, Send

#: A group whose generator takes this long over a member is sent as it comes, as Celery sends it.
SLOW_GENERATOR = 0.5


@dataclass
class _Part:
    """The members that belong to one app."""

    checks: list[Job] = field(default_factory=list)
    postponed: list[Callable[[], object]] = field(default_factory=list)
    sends: list[Send] = field(default_factory=list)


class Batch:
    """The sends of one group or chord, held until its last member is made."""

    def __init__(self, since: float, may_stream: Callable[[], bool], guard: bool | None, *, is_frozen: bool) -> None:
        #: Its members had their ids before this send.
        self.is_frozen = is_frozen
        #: By the id of each member that was a duplicate.
        self.survivors: dict[str, str] = {}
        #: The ``guard`` option, for members without their own.
        self.guard = guard
        self._parts: dict[Backlog, _Part] = {}
        self._last_added, self._may_stream = since, may_stream
        self._accepted = False

    def _part(self, backlog: Backlog) -> _Part:
        return self._parts.get(backlog) or self._parts.setdefault(backlog, _Part())

    def add(self, backlog: Backlog, send: Send) -> None:
        self._part(backlog).sends.append(send)

    def postpone(self, backlog: Backlog, check: Job | None, announce_and_add: Callable[[], object]) -> None:
        """Celery's signals for a member have to wait until the guards have allowed every member."""
        part = self._part(backlog)
        part.checks += [check] if check else []
        part.postponed.append(announce_and_add)

    def member_made(self, producer: Any) -> None:
        if time.monotonic() - self._last_added > SLOW_GENERATOR and self._may_stream():
            self.flush(producer)
        self._last_added = time.monotonic()

    def flush(self, producer: Any = None) -> None:
        for backlog, part in list(self._parts.items()):
            if part.checks and not self._accepted:
                backlog.check(part.checks, None)
            for announce_and_add in part.postponed:
                announce_and_add()
            del self._parts[backlog]
            backlog.deliver(part.sends, producer, accepted=self._accepted)
            jobs = [send.job for send in part.sends if send.job]
            self.survivors.update((job.id, job.survivor) for job in jobs if job.survivor)
            self._accepted = self._accepted or bool(jobs)


current_batch: ContextVar[Batch | None] = ContextVar("current_batch", default=None)


@contextlib.contextmanager
def batched(batch: Batch) -> Iterator[None]:
    token = current_batch.set(batch)
    try:
        yield
    finally:
        current_batch.reset(token)
    batch.flush()
