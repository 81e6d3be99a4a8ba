"""How an abort gets from a worker's main process to the process that runs the task.

Each executing process has a datagram socket and a thread that watches it. Sending is one system call
that never blocks, so it is safe in a signal handler and on any thread. A child also answers there what it is running.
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
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..model import outcomes
from ..store.connection import pack, unpack
from .abort import open_signals
from .process_group import lead_own_group

#: A worker's children find its channel and its pid here, whether they are forked or spawned.
CHANNEL_VARIABLE = "_CELERY_TENANCY_ABORTS"
TICKETS_A_DATAGRAM = 50
CENSUS, CENSUS_SECONDS = "census", 0.1


class Recent(NamedTuple):
    """One of a child's latest attempts. It has no outcome while it runs."""

    ticket: str
    outcome: outcomes.Outcome | None = None
    seconds: float | None = 0


#: For a main process that cannot read this child's reports. Under ``-O fast`` several can be unread.
recent: deque[Recent] = deque(maxlen=16)


class Census(NamedTuple):
    #: By ticket.
    attempts: dict[str, Recent]
    #: Children that live and did not answer, as under a C call that holds the GIL.
    silent: set[int]
    dead: set[int]


def new_channel() -> str:
    """A name, which any local user can see, and a secret. The children that this process starts listen to it."""
    channel = f"{secrets.token_hex(6)}:{secrets.token_hex(16)}"
    os.environ[CHANNEL_VARIABLE] = f"{channel} {os.getpid()}"
    return channel


def _address(channel: str, pid: int | str) -> str:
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


def take_census(channel: str, pids: Iterable[int]) -> Census:
    census, address = Census({}, set(), set()), _address(channel, secrets.token_hex(4))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker:
        asker.bind(address)
        asker.setblocking(False)
        for pid in pids:
            census.silent.add(pid)
            try:
                asker.sendto(f"{channel} {CENSUS}".encode(), _address(channel, pid))
            except BlockingIOError:
                pass
            except OSError:
                census.silent.remove(pid)
                census.dead.add(pid)
        deadline = time.monotonic() + CENSUS_SECONDS
        with contextlib.suppress(TimeoutError):
            while census.silent:
                asker.settimeout(max(deadline - time.monotonic(), 0.001))
                if answer := _authentic(channel, asker.recv(2**17)):
                    pid, rows = unpack(answer)
                    census.silent.discard(pid)
                    for ticket, kind, fields, seconds in rows:
                        census.attempts[ticket] = Recent(ticket, kind and getattr(outcomes, kind)(**fields), seconds)
    if sys.platform != "linux":
        os.unlink(address)
    return census


def _census_answer() -> bytes:
    rows: list[tuple[object, ...]] = []
    for ticket, outcome, seconds in reversed(list(recent)):
        if rows and isinstance(outcome, outcomes.Failed):
            # A datagram has room for one traceback, not for many.
            outcome = outcomes.Failed(outcome.error)
        rows.append((ticket, outcome and type(outcome).__name__, outcome and vars(outcome), seconds))
    return pack((os.getpid(), rows))


def _authentic(channel: str, datagram: bytes) -> bytes | None:
    sender, _, rest = datagram.partition(b" ")
    return rest if hmac.compare_digest(sender, channel.encode()) else None


def listen(channel: str) -> None:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.bind(_address(channel, os.getpid()))
    threading.Thread(target=_watch, args=(listener, channel), name="tenancy-aborts", daemon=True).start()


def _watch(listener: socket.socket, channel: str) -> None:
    with contextlib.suppress(OSError):
        while True:
            datagram, sender = listener.recvfrom(8192)
            if words := _authentic(channel, datagram):
                reason, *addressees = words.decode().split()
                for addressee in addressees:
                    open_signals.fire(addressee, reason)
                if reason == CENSUS:
                    with contextlib.suppress(OSError):
                        listener.sendto(b"%b %b" % (channel.encode(), _census_answer()), sender)


def prepare_child(**_signal: object) -> None:
    """Runs in each new child of a prefork pool."""
    channel, _, parent = os.environ.get(CHANNEL_VARIABLE, "").partition(" ")
    if channel and int(parent) == os.getppid():
        lead_own_group(int(parent), lambda: bool(recent) and recent[-1].outcome is None)
        listen(channel)
