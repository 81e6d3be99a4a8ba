"""Which children of a prefork pool can take a task. These parts of Celery are private; ``tests/compat`` pins them."""

from __future__ import annotations

import select
from typing import Any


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


def watch_pipes_only_for_writes(pool: Any, hub: Any) -> None:
    """On each turn of the loop, Celery tries to unregister every child's pipe, even if none is registered."""
    inner = pool._pool
    on_poll_start, unwritten = inner.on_poll_start, inner.outbound_buffer
    inner.on_poll_start = lambda: on_poll_start() if unwritten or hub.writers else None
