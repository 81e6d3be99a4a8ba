"""redis-py's client, for the plain commands that are off the hot path."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import redis
from redis import exceptions

from .cluster import Primary
from .retries import ONCE_MORE, REDIRECT_SECONDS, Retries, Turns

T = TypeVar("T")


class Client(redis.Redis):
    """A client whose commands and pipelines take turns, and follow the store's slot."""

    def __init__(self, primary: Primary, turns: Callable[[], Turns]) -> None:
        super().__init__(connection_pool=primary.pool)
        self._primary, self._turns = primary, turns

    def _following(self, command: Callable[[], T]) -> T:
        primary, turns = self._primary, self._turns()
        retries = Retries(primary, ONCE_MORE if primary.is_in_cluster else (), REDIRECT_SECONDS)
        turns.take()
        try:
            while True:
                try:
                    self.connection_pool = primary.find()
                    return command()
                except exceptions.RedisError as error:
                    if (pause := retries.pause_after(error)) is None:
                        raise
                turns.sleep(pause)
        finally:
            turns.give()

    def execute_command(self, *args: Any, **options: Any) -> Any:
        return self._following(partial(super().execute_command, *args, **options))

    def pipeline(self, *args: Any, **options: Any) -> Any:
        pipeline: Any = super().pipeline(*args, **options)

        def execute(commands: list[Any], **options: Any) -> Any:
            # A pipeline forgets its commands when it fails.
            pipeline.command_stack, pipeline.connection_pool = list(commands), self.connection_pool
            return type(pipeline).execute(pipeline, **options)

        pipeline.execute = lambda **options: self._following(partial(execute, pipeline.command_stack, **options))
        return pipeline

    def pubsub(self, **options: Any) -> Any:
        primary = self._primary
        pool = self.connection_pool = primary.find()
        subscription: Any = super().pubsub(**options)

        def get_message(**options: Any) -> Any:
            # Any node relays a notice, but a script learns that it was heard only if that was on its own.
            if primary.pool is not pool:
                raise exceptions.ConnectionError("The store has moved to another node.")
            return type(subscription).get_message(subscription, **options)

        if primary.is_in_cluster:
            subscription.get_message = get_message
        return subscription
