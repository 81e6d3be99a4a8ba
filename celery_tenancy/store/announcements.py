"""Endings that a client has taken, and whose event and signal a worker is yet to send."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgpack

from .connection import PAGE, Store
from .removal import Ending


class Announcement(NamedTuple):
    ending: Ending
    #: False if the worker has to store the result too.
    is_stored: bool


def add(store: Store, queue: str, announcements: Sequence[Announcement], *, keep: int | None) -> None:
    """``keep`` drops all but that many of the queue's newest."""
    packed = [msgpack.packb(each, unicode_errors="surrogateescape") for each in announcements]
    store.run("worker/announce", (queue, keep or 0, 0), packed)


def take(store: Store, queue: str) -> list[Announcement]:
    rows = [
        msgpack.unpackb(each, unicode_errors="surrogateescape")
        for each in store.run("worker/announce", (queue, 0, PAGE))
    ]
    return [Announcement(Ending._make(ending), is_stored) for ending, is_stored in rows]
