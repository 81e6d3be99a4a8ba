"""Which children of a prefork pool can take a task. These parts of Celery are private; ``tests/compat`` pins them."""

from __future__ import annotations

from typing import Any


def has_starting_child(pool: Any) -> bool:
    return bool(pool._pool._waiting_to_start)


def set_takes_jobs(pool: Any, pid: int, takes: bool) -> None:
    """Celery goes on writing jobs to a child that is exiting, where they wait until it is gone."""
    inner = pool._pool
    for pipe, child in inner._fileno_to_inq.items():
        if child.pid == pid:
            inner._all_inqueues.add(pipe) if takes else inner._all_inqueues.discard(pipe)
