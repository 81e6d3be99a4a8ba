"""Handing tasks to a prefork pool's children. These parts of Celery are private; ``tests/compat`` pins them."""

from __future__ import annotations

import select
from collections.abc import Callable
from typing import Any

#: The path from a consumer to what reads its children's messages.
READER = "pool._pool._result_handler"


def has_starting_child(pool: Any) -> bool:
    return bool(pool._pool._waiting_to_start)


def set_takes_jobs(pool: Any, pid: int, takes: bool) -> None:
    """Celery goes on writing jobs to a child that is exiting, where they wait until it is gone."""
    inner = pool._pool
    for pipe, child in inner._fileno_to_inq.items():
        if child.pid == pid:
            inner._all_inqueues.add(pipe) if takes else inner._all_inqueues.discard(pipe)


def write_now(pool: Any, hub: Any, job: Any) -> None:
    """Celery would first register every child's pipe with the loop, poll, and then wake the child twice."""
    inner = pool._pool
    header, body, size = job._payload
    if size < select.PIPE_BUF - len(header):
        # Celery takes the first write for the header, and a pipe takes this much whole or not at all.
        job._payload = (b"".join((header, body)), b"", 0)
    if hub.consolidate_callback:
        hub.consolidate_callback(list(inner._all_inqueues - inner._busy_workers)[:1])


def create_write_handlers(original: Callable[[Any], None], consumer: Any, hub: Any) -> None:
    """On each turn of the loop, Celery tries to unregister every child's pipe, even if none is registered."""
    original(hub)
    inner = consumer.pool._pool
    on_poll_start, unwritten = inner.on_poll_start, inner.outbound_buffer
    inner.on_poll_start = lambda: on_poll_start() if unwritten or hub.writers else None


def reading_from_children(original: Callable[..., Any], consumer: Any) -> Callable[..., Any]:
    """After each message, Celery registers the child's pipe anew. Only one that came in parts needs that."""

    def restore(pipe: int, handler: Callable[..., Any], *args: Any) -> None:
        if consumer.hub.readers.get(pipe) != (handler, args):
            consumer.hub.add_reader(pipe, handler, *args)

    return lambda _add_reader, pipe, on_message: original(restore, pipe, on_message)
