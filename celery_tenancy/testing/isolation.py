"""Cutting an app off from its broker, its result backend and its Redis, for as long as a test lasts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import celery
import kombu
from celery.backends.base import DisabledBackend
from celery.backends.cache import CacheBackend
from kombu.utils.functional import LRUCache

from ..app.extension import Extension, extension_of
from ..compat.redirection import redirected, transport_to

#: Nothing can come while the test's only thread waits for it.
_AT_ONCE = {"timeout": 0.001, "interval": 0.001}


class MemoryBackend(CacheBackend):
    """In memory. Waiting for a task that has not run times out at once."""

    def __init__(self, app: Any) -> None:
        super().__init__(app, url="memory://")
        self.client.cache = LRUCache()

    def wait_for(self, task_id: str, *_: Any, **options: Any) -> Any:
        return super().wait_for(task_id, **{**options, **_AT_ONCE})

    def get_many(self, task_ids: Any, *_: Any, **options: Any) -> Any:
        return super().get_many(task_ids, **{**options, **_AT_ONCE})


@contextmanager
def isolated(app: Any, redis_url: str, receive: Callable[[str, Any], None]) -> Iterator[None]:
    """What the app would publish to its broker goes to ``receive``, with the name of the queue."""
    extension, fresh = extension_of(app), Extension(app)
    parts = {
        **vars(fresh),
        "has_tasks": True,
        "settings": replace(fresh.settings, redis_url=redis_url, redis_options={}, backlog="redis"),
        # Priorities and queues stay those of the real broker.
        "broker": fresh.broker,
        "is_own_broker": lambda options: True,
    }
    transport = transport_to(receive)
    backend = MemoryBackend(app) if app.backend_cls or app.conf.result_backend else DisabledBackend(app)
    eager = "task_always_eager"
    with ExitStack() as stack:
        # In place, since a ``Tenancy`` may hold it already.
        stack.enter_context(mock.patch.dict(vars(extension), parts, clear=True))
        stack.enter_context(redirected(app, lambda *_, **__: kombu.Connection(transport=transport), backend))
        stack.enter_context(
            mock.patch.dict(app.conf.changes, {eager: False, f"{app.namespace}_{eager}".upper(): False})
        )
        # Celery's tracer and shared tasks go by the current app.
        stack.callback(celery.current_app.set_current)
        app.set_current()
        yield
