"""Storing many results in two round trips, where Celery's Redis backend takes two for each.

Celery's own ``store_result`` still makes each command. ``tests/features/test_round_trips.py`` exercises this.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from celery.backends.redis import RedisBackend, SentinelBackend


def can_batch(backend: Any) -> bool:
    """A subclass may read the replies to its writes."""
    return type(backend) in (RedisBackend, SentinelBackend)


class _Deferring:
    """Stands for a client and for its pipelines. It answers from what was read ahead, and holds the writes back."""

    def __init__(self, values: dict[bytes, Any], pipeline: Any) -> None:
        self.get, self._pipeline = values.__getitem__, pipeline

    def pipeline(self) -> Any:
        return contextlib.nullcontext(self)

    def execute(self) -> None:
        pass

    def __getattr__(self, command: str) -> Any:
        return getattr(self._pipeline, command)


@contextlib.contextmanager
def batched(backend: Any, task_ids: Sequence[str]) -> Iterator[Any]:
    """A backend that is good only for ``store_result`` of these tasks. What it stores is sent at the end."""
    keys = [backend.get_key_for_task(each) for each in task_ids]
    values = dict(zip(keys, backend.mget(keys), strict=True))
    # Not the backend itself, which other threads may use. The methods that were wrapped on it lead back to it.
    twin = object.__new__(type(backend))
    vars(twin).update(
        {name: each for name, each in vars(backend).items() if name not in ("store_result", "get", "set")}
    )
    with backend.client.pipeline() as pipeline:
        twin.client = _Deferring(values, pipeline)
        yield twin
        pipeline.execute()
