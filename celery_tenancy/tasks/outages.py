"""Waiting out an outage, where giving up would lose work."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from celery.backends.redis import RedisBackend
from redis.exceptions import OutOfMemoryError

from ..compat import private
from ..store.connection import insist
from .attempt import current_attempt

T = TypeVar("T")


def _insistent(method: Callable[..., T]) -> Callable[..., T]:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> T:
        attempt = current_attempt.get()
        if attempt is None or not attempt.concluding:
            return method(*args, **kwargs)
        # A full Redis empties only as tasks finish, so only a chord's members wait for room.
        full = (OutOfMemoryError,) if attempt.task.request.chord else ()
        return insist(lambda: method(*args, **kwargs), full)

    return call


def _insistent_pipelines(make: Callable[..., Any]) -> Callable[..., Any]:
    def pipeline(*args: Any, **kwargs: Any) -> Any:
        pipe = make(*args, **kwargs)

        def run(commands: list[Any], *args: Any, **kwargs: Any) -> Any:
            # A pipeline forgets its commands when it fails.
            pipe.command_stack = list(commands)
            return type(pipe).execute(pipe, *args, **kwargs)

        pipe.execute = lambda *args, **kwargs: _insistent(run)(pipe.command_stack, *args, **kwargs)
        return pipe

    return pipeline


def make_insistent(backend: Any) -> None:
    """A result that our task cannot store during an outage would hang its caller or its chord."""
    for name in ("store_result", "on_chord_part_return"):
        setattr(backend, name, _insistent(getattr(backend, name)))
    if isinstance(backend, RedisBackend):
        # It fails a chord on any error in joining the results, so there each command has to insist.
        client: Any = backend.client
        client.execute_command = _insistent(client.execute_command)
        client.pipeline = _insistent_pipelines(client.pipeline)
        private.keep_chord_claims(backend)
    backend.tenancy_insists = True
