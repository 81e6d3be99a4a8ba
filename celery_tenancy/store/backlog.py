"""Putting jobs into the backlog."""

from __future__ import annotations

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..model.errors import BacklogFull, Draining, EnqueueRefused, RateLimitError
from .connection import Session, Store, unpack

# These keep one script to a few milliseconds.
PAGE_JOBS, PAGE_BYTES, PAGE_TENANTS = 50, 2**20, 100

Patience = Callable[[], Iterable[float]]


class LaneSpec(NamedTuple):
    """What decides a job's lane. The scripts read False as nothing."""

    task: str
    tenant: str
    tier: str | bool
    queue: str
    #: Nothing named the queue, so the tier's own takes its place.
    routable: bool
    priority: int
    shape: str | bool
    groups: tuple[str, ...] | bool
    #: When the resolver was asked for ``tier``, by the caller's ``time.monotonic``.
    resolved_at: float = 0


@dataclass(slots=True)
class Job:
    lane: LaneSpec
    id: str
    deliveries: int
    costs: list[float]
    stamps: list[str]
    retry: bool
    #: Timestamps by the caller's clock. Only their distance from its now is sent.
    eta: float | None
    expires: float | None
    message: bytes = b""
    #: The job that this one goes on from, and whose checkpoint it takes over.
    follows: str | None = None

    def record(self, lane: int, now: float) -> dict[str, Any]:
        record: dict[str, Any] = {"lane": lane, "id": self.id, "deliveries": self.deliveries}
        if self.costs:
            record["costs"] = self.costs
        if self.stamps:
            record["stamps"] = self.stamps
        if self.retry:
            record["retry"] = True
        if self.eta is not None and self.eta > now:
            record["delay"] = (self.eta - now) * 1000
        if self.expires is not None:
            record["ttl"] = round((self.expires - now) * 1000)
        return record


class Placement(NamedTuple):
    job: str
    queue: str
    tier: str


def stamp_mark(header: str, value: object) -> str:
    return "stamp:" + hashlib.sha256(f"{header}\0{value}".encode(errors="surrogatepass")).hexdigest()[:24]


def _refusal(kind: str, tenant: str, scope: str, figure: Any) -> EnqueueRefused:
    if kind == "draining":
        return Draining(f"The {scope} {figure!r} is draining, and takes no new tasks.", tenant or None)
    if kind == "backlog":
        return BacklogFull(f"Tenant {tenant!r} would have more than its max_backlog of {figure} waiting.", tenant)
    if kind == "oversize":
        message = f"Tenant {tenant!r} sent more tasks at once than its enqueue_limit ever allows."
    else:
        message = f"Tenant {tenant!r} is over its enqueue_limit. Try again in {figure / 1000:.3g} s."
    return RateLimitError(message, tenant, figure / 1000)


def _pages(jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
    start = size = 0
    for index, job in enumerate(jobs):
        if index - start == PAGE_JOBS or size > PAGE_BYTES:
            yield jobs[start:index]
            start, size = index, 0
        size += len(job.message)
    yield jobs[start:]


def _demand_pages(jobs: Sequence[Job]) -> list[list[tuple[LaneSpec, int]]]:
    """Each tenant's demand lies whole on one page."""
    if len(jobs) == 1:
        return [[(jobs[0].lane, 1)]]
    wanted = Counter(job.lane._replace(groups=False, priority=0) for job in jobs)
    pages: list[list[tuple[LaneSpec, int]]] = [[]]
    for demand in sorted(wanted.items(), key=lambda each: each[0].tenant):
        if len(pages[-1]) >= PAGE_TENANTS and pages[-1][-1][0].tenant != demand[0].tenant:
            pages.append([])
        pages[-1].append(demand)
    return pages


def _enqueue(
    store: Store,
    patience: Patience,
    *,
    jobs: Sequence[Job] = (),
    demands: Sequence[tuple[LaneSpec, int]] = (),
    broker: bool = False,
    dry_run: bool = False,
    dropped: Sequence[str] = (),
) -> list[Any]:
    lanes: dict[LaneSpec, int] = {}
    now = time.time()
    records = [job.record(lanes.setdefault(job.lane, len(lanes) + 1), now) for job in jobs]

    def request(session: Session) -> object:
        return session.id, session.serial, broker, demands, dry_run, list(lanes), records, dropped

    messages = () if broker else [job.message for job in jobs]
    reply = unpack(store.run("send" if demands else "send_accepted", request, messages, patience()))
    if reply[0] != "accepted":
        raise _refusal(*reply)
    return reply[1]  # type: ignore[no-any-return]


def enqueue(
    store: Store, jobs: Sequence[Job], patience: Patience, *, guarded: bool, broker: bool, dropped: Sequence[str] = ()
) -> list[Placement]:
    """Stores all of the jobs, or none if a guard refuses any. Placements come only with ``broker``."""
    demands: Sequence[tuple[LaneSpec, int]] = ()
    if guarded:
        *earlier, demands = pages = _demand_pages(jobs)
        for page in pages if earlier else ():
            _enqueue(store, patience, demands=page, dry_run=True)
        for page in earlier:
            _enqueue(store, patience, demands=page)
    if not broker and len(jobs) > PAGE_JOBS:
        # Fewer tenants a page is less work for Redis, and only the order within a tenant matters.
        jobs = sorted(jobs, key=lambda job: job.lane.tenant)
    placements = []
    for some in _pages(jobs):
        placements += _enqueue(store, patience, jobs=some, demands=demands, broker=broker, dropped=dropped)
        demands, dropped = (), ()
    return [Placement(*placement) for placement in placements]
