"""How an abort gets from a worker's main process to the process that runs the task.

Each executing process has a datagram socket and a thread that watches it. Sending is one system call
that never blocks, so it is safe in a signal handler and on any thread.
"""

from __future__ import annotations

import _socket
import contextlib
import hmac
import os
import secrets
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence

from .abort import open_signals

#: A worker's children find its channel and its pid here, whether they are forked or spawned.
CHANNEL_VARIABLE = "_CELERY_TENANCY_ABORTS"
TICKETS_A_DATAGRAM = 50


def new_channel() -> str:
    """A name, which any local user can see, and a secret. The children that this process starts listen to it."""
    channel = f"{secrets.token_hex(6)}:{secrets.token_hex(16)}"
    os.environ[CHANNEL_VARIABLE] = f"{channel} {os.getpid()}"
    return channel


def _address(channel: str, pid: int) -> str:
    name = f"celery-tenancy-{channel.partition(':')[0]}-{pid}"
    # Linux's abstract names need no writable folder, and leave nothing behind.
    return f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)


def post(channel: str, pids: Iterable[int], reason: str, tickets: Sequence[str]) -> None:
    # The raw socket type, because gevent's may not be used from its hub or from another thread.
    sender = _socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sender.setblocking(False)
    with contextlib.closing(sender):
        for pid in pids:
            for start in range(0, len(tickets), TICKETS_A_DATAGRAM):
                words = " ".join([channel, reason, *tickets[start : start + TICKETS_A_DATAGRAM]])
                # A process that is gone has nothing to abort. One that is new or busy is told again.
                with contextlib.suppress(OSError):
                    sender.sendto(words.encode(), _address(channel, pid))


def listen(channel: str) -> None:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.bind(_address(channel, os.getpid()))
    threading.Thread(target=_watch, args=(listener, channel), name="tenancy-aborts", daemon=True).start()


def _watch(listener: socket.socket, channel: str) -> None:
    with contextlib.suppress(OSError):
        while True:
            sender, _, rest = listener.recv(8192).partition(b" ")
            if hmac.compare_digest(sender, channel.encode()):
                reason, *addressees = rest.decode().split()
                for addressee in addressees:
                    open_signals.fire(addressee, reason)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def prepare_child(**_signal: object) -> None:
    """Runs in each new child of a prefork pool."""
    channel, _, parent = os.environ.get(CHANNEL_VARIABLE, "").partition(" ")
    if channel and int(parent) == os.getppid():
        # A SIGTERM to the worker's whole group would otherwise kill the children in mid-task.
        os.setpgrp()
        threading.Thread(target=_die_with, args=(int(parent),), name="tenancy-orphan-watch", daemon=True).start()
        listen(channel)
