"""The failures that Redis keeps: reading them, and replaying or discarding them."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..model.history import FailedTask, FailureGroup
from ..model.scopes import Scope
from . import bodies
from .connection import ONCE_MORE, PAGE, Store, unpack
from .listing import moment, reprs, sought


class Filter(NamedTuple):
    scope: Scope = Scope()
    error: str | None = None
    #: Times of failures, in microseconds by Redis's clock.
    since: int | None = None
    before: int | None = None
    id: str | None = None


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
        sent_at=moment(int(row["job"])),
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
    since, before = wanted.since or False, wanted.before or False
    while True:
        request = (
            wanted.scope.filters,
            sought(wanted.error),
            since,
            before,
            size,
            sought(wanted.id),
            details,
            oldest_first,
        )
        summary, *messages = store.run("manage/failed", request)
        rows, last, horizon = unpack(summary)
        yield [_kept(store, row, message, details) for row, message in zip(rows, messages, strict=True)]
        if not last:
            return
        since, before = (last, before or horizon) if oldest_first else (since, last)


def groups(store: Store, scope: Scope) -> list[FailureGroup]:
    with store.client() as client:
        rows = client.hgetall(f"{store.prefix}failed_groups" + (f":{scope.tenant}" if scope.tenant else ""))
    found = [FailureGroup(*field.decode().rsplit("\0", 2), count=int(count)) for field, count in rows.items()]  # type: ignore[misc]
    wanted = [each for each in found if scope.task in (None, each.task) and scope.queue in (None, each.queue)]
    return sorted(wanted, key=lambda each: (-each.count, each.error, each.task, each.queue))


def take(store: Store, replays: Sequence[Replay]) -> list[Replay]:
    """Returns those that nobody else had taken."""
    with bodies.set_aside(store, replays, lambda: ONCE_MORE, insist=True):
        entries = [(each.job, each.id or False, each.body or False) for each in replays]
        messages = [b"" if each.body else each.message for each in replays]
        taken = store.call("manage/replay", (uuid.uuid4().hex, entries), messages)
    return [each for each in replays if each.job in taken]
