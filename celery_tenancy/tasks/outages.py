"""Waiting out an outage of the result backend, where giving up would lose work."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from celery.backends.redis import RedisBackend
from redis.exceptions import OutOfMemoryError

from ..compat import private
from ..compat.chords import count_members_once
from ..model.outcomes import Continued, Outcome, Returned
from ..store.retries import OUTAGES, insist
from .attempt import current_attempt
from .first_results import FirstResults
from .full_redis import Overdraft

logger = logging.getLogger(__name__)

T = TypeVar("T")

ROOM_SECONDS = 0.5

#: Set while a task that will not run gets its result, which takes the place of its message.
replacing_message: ContextVar[bool] = ContextVar("replacing_message", default=False)


class NoRoom(BaseException):
    """The attempt was aborted as it waited for room. Not an ``Exception``, on which Celery would fail the task."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def _wait_out(error: Exception, again: Callable[[], T]) -> T:
    attempt = current_attempt.get()
    if attempt is None or not attempt.concluding or not isinstance(error, (*OUTAGES, OutOfMemoryError)):
        raise error
    tries = itertools.count()
    while True:
        try:
            return insist(again)
        except OutOfMemoryError:
            # A full Redis empties only as tasks finish, so only a chord's members wait for room.
            request = attempt.task.request
            if not request.chord:
                raise
            if not next(tries):
                logger.warning("The result backend is full, so %s[%s] waits for room.", request.task, request.id)
        if attempt.signal.wait(ROOM_SECONDS):
            raise NoRoom(Continued(attempt.successor) if attempt.successor else Returned())


def _resend(overdraft: Overdraft, error: Exception, again: Callable[[], Any], commands: list[Any]) -> Any:
    def despite_full() -> Any:
        try:
            return again()
        except OutOfMemoryError:
            replies = overdraft.send(commands, any_size=replacing_message.get())
            if replies is None:
                raise
            return replies

    if isinstance(error, OutOfMemoryError) and (replacing_message.get() or current_attempt.get()):
        return private.recovering(despite_full, _wait_out)()
    return _wait_out(error, despite_full)


def make_insistent(backend: Any) -> None:
    """A result that our task cannot store during an outage would hang its caller or its chord."""
    if hasattr(backend, "tenancy_insists"):
        return
    backend.tenancy_insists = True
    if isinstance(backend, RedisBackend):
        # It fails a chord on any error in joining the results, so there each command has to insist.
        overdraft = Overdraft(backend)
        private.recover_commands(backend.client, partial(_resend, overdraft))
    count_members_once(backend)
    FirstResults.install(backend)
    for name in ("store_result", "on_chord_part_return"):
        setattr(backend, name, private.recovering(getattr(backend, name), _wait_out))
