"""Taking jobs out: revoke, clear, release, and the results that they are then owed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..model.scopes import Scope
from . import bodies, reports
from .connection import PAGE, Store, pages, unpack

#: In a catalogue's member, the lengths of the digests of the tenant and of the lane.
TENANT_DIGITS, LANE_DIGITS = 8, 16


class Ending(NamedTuple):
    job: str
    id: str
    task: str
    #: "revoked", "expired", "lost", "unreadable" or "released".
    verdict: str
    detail: Any
    #: Empty if the broker holds it.
    message: bytes


def id_mark(task_id: object) -> str:
    return f"id:{task_id}"


def revoke(store: Store, marks: Sequence[str], tenant: str | None = None) -> tuple[list[str], set[str]]:
    """Says "cancelled", "finished" or "unknown" of each mark, and names the queues that now have endings."""
    found: list[str] = []
    queues, cursor = set(), "0"
    while len(found) < len(marks):
        page = marks[len(found) : len(found) + PAGE]
        more, cursor, touched = store.call("manage/revoke", (page, cursor, tenant or False))
        found += more
        queues.update(touched)
    return found, queues


def _lanes_of_task(store: Store, queue: str, task: str) -> Iterator[list[str]]:
    """From the catalogues of ``lib/lanes.lua``. A lane can go from one to the other as a key's jobs go, and back."""
    start = f"{queue}\0{task}\0".encode()
    for part in ("waiting", "scheduled", "waiting"):
        members, low = [b""] * PAGE, b"[" + start
        while len(members) == PAGE:
            with store.client() as client:
                members = client.zrangebylex(f"{store.prefix}catalogue:{part}", low, b"(%b\xff" % start, 0, PAGE)
            ids = [each[len(start) + TENANT_DIGITS :].decode() for each in members]
            yield [f"{each[:LANE_DIGITS]}{queue}{each[LANE_DIGITS:]}" for each in ids]
            low = b"(" + b"".join(members[-1:])


def _indexed_lanes(store: Store, scope: Scope) -> Iterator[list[str]]:
    if scope.tenant is not None:
        yield from store.members(f"lanes:tenant:{scope.tenant}", PAGE)
        return
    for queue in [scope.queue] if scope.queue else reports.queue_names(store):
        if scope.task:
            yield from _lanes_of_task(store, queue, scope.task)
        else:
            yield from store.members(f"lanes:queue:{queue}", PAGE)


def lanes_in(store: Store, scope: Scope) -> Iterator[Sequence[str]]:
    """Pages of lanes, among which are all of the scope's that have a waiting or scheduled job."""
    seen: set[str] = set()
    for lanes in _indexed_lanes(store, scope):
        yield from pages([lane for lane in lanes if lane not in seen])
        seen.update(lanes)


def evict(store: Store, scope: Scope, how: str) -> tuple[int, set[str]]:
    """Returns how many jobs it took, and the queues that now have endings."""
    taken, queues = 0, set()
    for lanes in lanes_in(store, scope):
        while lanes:
            emptied, more, touched = store.call("manage/evict", (lanes, scope.filters, how))
            lanes, taken = lanes[emptied:], taken + more
            queues.update(touched)
    return taken, queues


def abort_running(store: Store, scope: Scope, *, dry_run: bool = False) -> int:
    return sum(
        store.call("manage/abort", (page, scope.filters, dry_run)) for page in pages(reports.running_jobs(store))
    )


def take_endings(
    store: Store, *, queue: str, written: Sequence[str], loan: float, succeeded: Sequence[str] = ()
) -> tuple[list[Ending], bool]:
    """Also says whether some are put off until an attempt with the same id stops."""
    summary, *messages = store.run("worker/endings", (queue, written, succeeded, round(loan * 1000)))
    rows, postponed = unpack(summary)
    endings = [
        Ending(job, task_id, task, verdict, detail, bodies.load(store, message, body, renamed and task_id))
        for (job, task_id, task, verdict, detail, body, renamed), message in zip(rows, messages, strict=True)
    ]
    return endings, postponed


def _finished(store: Store) -> Iterator[tuple[str, int]]:
    """Each finished task's id and serial, the newest first. One may come twice."""
    for start in itertools.count(1, PAGE):
        with store.client() as client:
            entries = client.lrange(f"{store.prefix}finished", 1 - start - PAGE, -start)
        if not entries:
            return
        for entry in reversed(entries):
            _, last, ids = unpack(entry)
            yield from zip(reversed(ids), itertools.count(last, -1))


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
    entries, dropped = list(dict.fromkeys(_finished(store))), 0
    age = False if retention is None else retention * 1000
    for start in range(0, len(entries), 4 * PAGE):
        request = (entries[start : start + 4 * PAGE], queue or False, age, False if keep is None else keep, dry_run)
        kept, more = store.call("manage/clean", request)
        keep, dropped = keep and keep - kept, dropped + more
        if progress:
            progress(more)
    return dropped
