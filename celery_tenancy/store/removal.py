"""Taking jobs out: revoke, clear, release, and the results that they are then owed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .link import Link, unpack

PAGE = 50


class Ending(NamedTuple):
    job: str
    id: str
    task: str
    #: "revoked", "expired", "lost" or "released".
    verdict: str
    detail: Any
    #: Empty if the broker holds it.
    message: bytes


def pages(items: Sequence[str]) -> Iterator[Sequence[str]]:
    return (items[start : start + PAGE] for start in range(0, len(items), PAGE))


def id_mark(task_id: object) -> str:
    return f"id:{task_id}"


def revoke(link: Link, marks: Sequence[str]) -> tuple[list[str], set[str]]:
    """Says "cancelled", "finished" or "unknown" of each mark, and names the queues that now have endings."""
    found: list[str] = []
    queues, cursor = set(), "0"
    while len(found) < len(marks):
        more, cursor, touched = link.call("revoke", (marks[len(found) : len(found) + PAGE], cursor))
        found += more
        queues.update(touched)
    return found, queues


def lanes_in(link: Link, scope: str, name: str) -> Iterator[Sequence[str]]:
    if scope == "task":
        return pages([lane_id for lane_id, lane in link.records("lanes").items() if lane["task"] == name])
    return link.members(f"ages:{scope}:{name}", PAGE)


def evict(link: Link, scope: str, name: str, how: str) -> tuple[int, set[str]]:
    """Returns how many jobs it took, and the queues that now have endings."""
    taken, queues = 0, set()
    for lanes in lanes_in(link, scope, name):
        while lanes:
            emptied, more, touched = link.call("evict", (lanes, how))
            lanes, taken = lanes[emptied:], taken + more
            queues.update(touched)
    return taken, queues


def abort_running(link: Link, scope: str, name: str) -> int:
    with link.client() as client:
        held = [client.hgetall(f"{link.prefix}held:{worker}") for worker in link.records("workers")]
    jobs = [job.decode() for attempts in held for ticket, job in attempts.items() if ticket != b"serial"]
    return sum(link.call("abort", (page, scope, name)) for page in pages(jobs))


def take_endings(link: Link, *, queue: str, written: Sequence[str], loan: float) -> tuple[list[Ending], bool]:
    """Also says whether some are put off until an attempt with the same id stops."""
    summary, *messages = link.run("endings", (queue, written, round(loan * 1000)))
    rows, postponed = unpack(summary)
    return [Ending._make((*row, message)) for row, message in zip(rows, messages, strict=True)], postponed


def clean(
    link: Link,
    *,
    queue: str | None,
    retention: float | None,
    keep: int | None,
    dry_run: bool,
    progress: Callable[[int], object] | None,
) -> int:
    """Drops the records of finished tasks that are older than ``retention``, or beyond the newest ``keep``."""
    index = f"{link.prefix}finished"
    with link.client() as client:
        ended = dict(client.zscan_iter(index, count=1000))
        ids = [member.decode() for member in sorted(ended, key=ended.__getitem__, reverse=True)]
        cutoff = link.call("report", ((), ()))[0] - retention * 1000 if retention is not None else 0
        seen = dropped = 0
        for page in pages(ids):
            doomed = []
            for task_id, record in zip(page, client.mget([f"{link.prefix}done:{each}" for each in page]), strict=True):
                if record and queue in (None, unpack(record)[1]):
                    seen += 1
                    if ended[task_id.encode()] < cutoff or (keep is not None and seen > keep):
                        doomed.append(task_id)
            dropped += len(doomed)
            if doomed and not dry_run:
                client.delete(*[f"{link.prefix}done:{each}" for each in doomed])
                client.zrem(index, *doomed)
            if progress:
                progress(len(doomed))
    return dropped
