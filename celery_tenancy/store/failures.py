"""The failures that Redis keeps: reading them, and replaying or discarding them."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..model.history import FailedTask
from . import bodies, failure_index
from .connection import PAGE, Store, unpack
from .failure_index import Filter
from .listing import moment, reprs, sought, time_of_send
from .retries import ONCE_MORE


class Kept(NamedTuple):
    job: str
    #: For ``Filter.before``, to go on after this one.
    at: int
    info: FailedTask
    message: bytes


@dataclass
class Replay:
    job: str
    #: The new task's. None discards the failure.
    id: str | None = None
    message: bytes = b""
    body: str | None = None


def _kept(store: Store, row: dict[str, Any], inline: bytes, details: bool) -> Kept:
    message = bodies.load(store, inline, row.get("body")) if details else b""
    argsrepr, kwargsrepr = reprs(message)
    info = FailedTask(
        id=row["id"],
        task=row["task"],
        tenant=row["tenant"] or None,
        queue=row["queue"],
        sent_at=time_of_send(row["job"]),
        failed_at=moment(row["at"]),
        error=row["error"],
        error_text=row.get("text"),
        traceback=row.get("traceback"),
        argsrepr=argsrepr,
        kwargsrepr=kwargsrepr,
        can_replay="kept" in row,
        holds_key=row["holds_key"],
    )
    return Kept(row["job"], row["at"], info, message)


def scan(
    store: Store, wanted: Filter, *, details: bool, size: int = PAGE, oldest_first: bool = False
) -> Iterator[list[Kept]]:
    """Pages of the failures that there were when it began."""
    jobs, page = failure_index.jobs(store, wanted, oldest_first), list[bytes]()
    while page := [*page, *itertools.islice(jobs, size - len(page))]:
        request = (page, wanted.scope.filters, sought(wanted.error), details)
        summary, *messages = store.run("manage/failed", request)
        rows, seen = unpack(summary)
        found = (_kept(store, row, message, details) for row, message in zip(rows, messages, strict=True))
        yield [kept for kept in found if not wanted.ids or kept.info.id in wanted.ids]
        page = page[seen:]


def take(store: Store, replays: Sequence[Replay]) -> list[Replay]:
    """Returns those that nobody else had taken."""
    with bodies.set_aside(store, replays, lambda: ONCE_MORE, insist=True):
        entries = [(each.job, each.id or False, each.body or False) for each in replays]
        messages = [b"" if each.body else each.message for each in replays]
        taken = store.call("manage/replay", (uuid.uuid4().hex, entries), messages)
    return [each for each in replays if each.job in taken]
