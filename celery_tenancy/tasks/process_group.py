"""A prefork child leads a process group of its own, which holds its tasks' subprocesses and dies with it."""

from __future__ import annotations

import fcntl
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from celery import signals


def lead_own_group(parent: int, is_in_task: Callable[[], bool]) -> None:
    """A SIGTERM to the worker's group then spares the task. A SIGKILL would spare its subprocesses, hence the rest."""
    os.setpgrp()
    if sys.platform == "linux":
        _kill_group_at_death(is_in_task)
    else:
        threading.Thread(target=_kill_group_after, args=(parent,), name="tenancy-orphan-watch", daemon=True).start()


def _kill_group_at_death(is_in_task: Callable[[], bool]) -> None:
    """Celery has Linux kill a child along with its worker, so no code of ours gets to run. The kernel does it for us.

    When one end of a pipe closes, it signals the owner of the other. Both ends are ours, and close as we die.
    """
    ends = list(os.pipe())
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close_copies() -> None:
        while ends:
            os.close(ends.pop())

    def spare_group(**_: object) -> None:
        for end in () if is_in_task() else ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)

    # A task's own forks would keep the pipe open.
    os.register_at_fork(after_in_child=close_copies)
    # What a finished task left running on purpose outlives an orderly exit, as in Celery.
    signals.worker_process_shutdown.connect(spare_group, weak=False)


def _kill_group_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
