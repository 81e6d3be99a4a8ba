"""Django ties database connections to threads. All of this does nothing in a process without Django."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")


def is_in_use() -> bool:
    return "django.db" in sys.modules and bool(sys.modules["django.conf"].settings.configured)


def set_up() -> None:
    """Celery does this for a worker and for beat, but not for its other commands."""
    has_project = "django.conf" in sys.modules and os.environ.get("DJANGO_SETTINGS_MODULE")
    # `loading` stays true once the set-up has begun.
    if has_project and not import_module("django.apps").apps.loading:
        sys.modules["django"].setup()


def _open_connections() -> list[Any]:
    connections = sys.modules["django.db"].connections.all(initialized_only=True) if is_in_use() else ()
    return [each for each in connections if each.connection is not None]


def _in_transaction(connection: Any) -> bool:
    return bool(connection.in_atomic_block or not connection.autocommit)


class Transactions:
    """The transactions that this thread has open, and that can still commit."""

    def __init__(self) -> None:
        self._connections = [each for each in _open_connections() if _in_transaction(each) and not each.needs_rollback]

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        """A query inside sees what they have written, and can fail without spoiling them."""
        with contextlib.ExitStack() as savepoints:
            for connection in self._connections:
                savepoints.enter_context(sys.modules["django.db"].transaction.atomic(connection.alias))
            yield

    @property
    def lost(self) -> bool:
        """Even a savepoint could not be restored, so Django would roll back in silence where it should commit."""
        return any(each.needs_rollback for each in self._connections)


def close_broken_connections() -> bool:
    """Returns whether there were any. The next query opens a new one."""
    idle = [each for each in _open_connections() if not _in_transaction(each)]
    broken = [each for each in idle if each.errors_occurred and not each.is_usable()]
    for connection in broken:
        connection.close()
    return bool(broken)


def close_connections() -> None:
    for connection in _open_connections():
        connection.close()


def on_orm_thread(call: Callable[[], T]) -> Awaitable[T]:
    """Runs ``call`` where this coroutine's queries run."""
    from asgiref.sync import sync_to_async

    return sync_to_async(call)()


def run_queries_on(executor: Executor) -> None:
    """For the current context, ``sync_to_async`` and so Django's asynchronous queries use ``executor``."""
    asgiref = sys.modules.get("asgiref.sync")
    if asgiref:
        key = asgiref.ThreadSensitiveContext()
        asgiref.SyncToAsync.thread_sensitive_context.set(key)
        asgiref.SyncToAsync.context_to_thread_executor[key] = executor
        asgiref.AsyncToSync.executors.current = None
