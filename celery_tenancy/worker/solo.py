"""Watching a Redis broker while the solo pool runs a task on the loop."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from ..compat import redis_polls
from .routine import Routine, Work

LOOK_SECONDS = 0.02


class BrokerWatch:
    """The loop has asked for a message before the task starts. That would be lost if it lay unread at a death."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._lock = threading.Lock()
        self._is_away = self._was_away = self._is_looking = False
        self.routine = Routine("The tenancy broker watch", self._look)

    def during(self, work: Work) -> float | None:
        self._is_away = self._was_away = True
        if not self._is_looking:
            self.routine.poke()
        try:
            return work()
        finally:
            with self._lock:
                self._is_away = False

    def _look(self) -> float | None:
        # Each side writes before it reads, so one of them sees the other.
        was_looking, self._is_looking = self._is_looking, False
        if not (self._is_away or self._was_away):
            return None
        self._is_looking, self._was_away = True, False
        with self._lock:
            if (
                was_looking
                and self._is_away
                and redis_polls.has_polls(transport := self._consumer.connection.transport)
            ):
                try:
                    redis_polls.secure_replies(transport, self._consumer.hub.call_soon)
                except self._consumer.connection_errors as error:
                    # Celery then connects again.
                    self._consumer.hub.call_soon(partial(_raise, error))
        return LOOK_SECONDS


def _raise(error: Exception) -> None:
    raise error
