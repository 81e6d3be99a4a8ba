"""Taking jobs out: revoke, clear, release, and the results that they are then owed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from . import reports
from .connection import PAGE, Store, pages, unpack


class Ending(NamedTuple):
    job: str
    id: str
    task: str
    #: "revoked", "expired", "lost" or "released".
    verdict: str
    detail: Any
    #: Empty if the broker holds it.
    message: bytes


def id_mark(task_id: object) -> str:
    return f"id:{task_id}"


def revoke(store: Store, marks: Sequence[str]) -> tuple[list[str], set[str]]:
    """Says "cancelled", "finished" or "unknown" of each mark, and names the queues that now have endings."""
    found: list[str] = []
    queues, cursor = set(), "0"
    while len(found) < len(marks):
        more, cursor, touched = store.call("revoke", (marks[len(found) : len(found) + PAGE], cursor))
        found += more
        queues.update(touched)
    return found, queues


def lanes_in(store: Store, scope: str, name: str) -> Iterator[Sequence[str]]:
    if scope == "task":
        return pages([lane_id for lane_id, lane in store.records("lanes").items() if lane["task"] == name])
    return store.members(f"ages:{scope}:{name}", PAGE)


def evict(store: Store, scope: str, name: str, how: str) -> tuple[int, set[str]]:
    """Returns how many jobs it took, and the queues that now have endings."""
    taken, queues = 0, set()
    for lanes in lanes_in(store, scope, name):
        while lanes:
            emptied, more, touched = store.call("evict", (lanes, how))
            lanes, taken = lanes[emptied:], taken + more
            queues.update(touched)
    return taken, queues


def abort_running(store: Store, scope: str, name: str) -> int:
    with store.client() as client:
        held = [client.hgetall(f"{store.prefix}held:{worker}") for worker in store.records("workers")]
    jobs = [job.decode() for attempts in held for ticket, job in attempts.items() if ticket != b"serial"]
    return sum(store.call("abort", (page, scope, name)) for page in pages(jobs))


def take_endings(store: Store, *, queue: str, written: Sequence[str], loan: float) -> tuple[list[Ending], bool]:
    """Also says whether some are put off until an attempt with the same id stops."""
    summary, *messages = store.run("endings", (queue, written, round(loan * 1000)))
    rows, postponed = unpack(summary)
    return [Ending._make((*row, message)) for row, message in zip(rows, messages, strict=True)], postponed


def clean(
    store: Store,
    *,
    queue: str | None,
    retention: float | None,
    keep: int | None,
    dry_run: bool,
    progress: Callable[[int], object] | None,
) -> int:
    """Drops the records of finished tasks that are older than ``retention``, or beyond the newest ``keep``."""
    index = f"{store.prefix}finished"
    with store.client() as client:
        ended = dict(client.zscan_iter(index, count=1000))
        ids = [member.decode() for member in sorted(ended, key=ended.__getitem__, reverse=True)]
        cutoff = reports.now(store) - retention * 1000 if retention is not None else 0
        seen = dropped = 0
        for page in pages(ids):
            doomed = []
            for task_id, record in zip(page, client.mget([f"{store.prefix}done:{each}" for each in page]), strict=True):
                if record and queue in (None, unpack(record)[1]):
                    seen += 1
                    if ended[task_id.encode()] < cutoff or (keep is not None and seen > keep):
                        doomed.append(task_id)
            dropped += len(doomed)
            if doomed and not dry_run:
                client.delete(*[f"{store.prefix}done:{each}" for each in doomed])
                client.zrem(index, *doomed)
            if progress:
                progress(len(doomed))
    return dropped
