"""Putting jobs into the backlog."""

from __future__ import annotations

import base64
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from ..model.errors import BacklogFull, Draining, RateLimitError, StoreUnavailable
from ..model.scopes import Scope
from . import bodies
from .connection import Session, Store, pack, unpack
from .connection import pages as pages_of

# These keep one script to a few milliseconds.
PAGE_JOBS, PAGE_SIZE, PAGE_TENANTS = 50, 2**18, 100
#: A stamp costs a script about as much as this many bytes of message.
STAMP_SIZE = 1000
#: About what Redis needs for a job beside its message, in bytes.
JOB_OVERHEAD = 400

_NO_OUTLINE: tuple[object, ...] = (False,) * 8

Patience = Callable[[], Iterable[float]]


class LaneSpec(NamedTuple):
    """What decides a job's lane. The scripts read False as nothing."""

    task: str
    tenant: str
    tier: str | bool
    queue: str
    #: Nothing named the queue, so the tier's own takes its place.
    routable: bool
    #: The lowest goes first.
    priority: int
    shape: str | bool
    groups: tuple[str, ...] | bool
    #: When the resolver was asked for ``tier``, by the caller's ``time.monotonic``.
    resolved_at: float = 0

    def describe(self) -> tuple[object, ...]:
        """As ``lib/filing.lua`` reads it."""
        task, tenant, tier, queue, routable, priority, shape, groups, resolved_at = self
        age = int((time.monotonic() - resolved_at) * 1000) if tier else 0
        digest = _digest(tenant, task, priority, shape, groups)
        return digest, tenant, queue, task, priority, routable, tier, age, shape, groups


@lru_cache(4096)
def _digest(*identity: object) -> bytes:
    return base64.urlsafe_b64encode(hashlib.blake2b(pack(identity), digest_size=12).digest())


_EXTRAS = ("costs", "stamps", "retry", "follows", "body", "key")
_extras_of = attrgetter(*_EXTRAS)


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
    #: The key under which a large message has been put.
    body: str | None = None
    #: As ``lib/keys.lua`` reads it.
    key: dict[str, Any] | None = None
    #: Once it has been sent: the id of the task that it was a duplicate of.
    survivor: str | None = None

    def extra(self) -> dict[str, Any] | bool:
        given = _extras_of(self)
        extra = {name: value for name, value in zip(_EXTRAS, given, strict=True) if value} if any(given) else {}
        if self.eta is not None and self.eta > time.time():
            extra["delay"] = (self.eta - time.time()) * 1000
        if self.expires is not None:
            extra["ttl"] = round((self.expires - time.time()) * 1000)
        return extra or False


class Placement(NamedTuple):
    job: str
    queue: str
    tier: str


def stamp_mark(header: str, value: object) -> str:
    return "stamp:" + hashlib.sha256(f"{header}\0{value}".encode(errors="surrogatepass")).hexdigest()[:24]


def _refusal(kind: str, tenant: str = "", figure: Any = None) -> Exception:
    if kind == "evicted":
        return StoreUnavailable("Redis is full: it evicted a large message before that could be filed.")
    if kind == "draining":
        return Draining(f"The {Scope.from_id(figure)} is draining, and takes no new tasks.", tenant or None)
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
        if index - start == PAGE_JOBS or size > PAGE_SIZE:
            yield jobs[start:index]
            start, size = index, 0
        size += (0 if job.body else len(job.message)) + STAMP_SIZE * len(job.stamps)
    yield jobs[start:]


def _demand_pages(jobs: Sequence[Job]) -> list[list[tuple[LaneSpec, int]]]:
    """Each tenant's demand lies whole on one page."""
    wanted = Counter(job.lane._replace(groups=False, priority=0) for job in jobs)
    pages: list[list[tuple[LaneSpec, int]]] = [[]]
    for demand in sorted(wanted.items(), key=lambda each: each[0].tenant):
        if len(pages[-1]) >= PAGE_TENANTS and pages[-1][-1][0].tenant != demand[0].tenant:
            pages.append([])
        pages[-1].append(demand)
    return pages


def _call(
    store: Store,
    patience: Patience,
    *,
    guarded: bool,
    jobs: Sequence[Job] = (),
    demands: Sequence[tuple[LaneSpec, int]] = (),
    **options: object,
) -> list[Any]:
    lanes: dict[LaneSpec, int] = {}
    rows = [(lanes.setdefault(job.lane, len(lanes) + 1), job.id, job.deliveries, job.extra()) for job in jobs]
    if demands:
        options["demands"] = [(lanes.setdefault(lane, len(lanes) + 1), count) for lane, count in demands]
    descriptions, outline = list(map(LaneSpec.describe, lanes)), _NO_OUTLINE
    if len(rows) == 1 and not (rows[0][3] or options.get("dropped")):
        digest, tenant, queue, _, _, routable, tier = descriptions[0][:7]
        outline = (*rows[0][1:3], digest, tenant, queue, routable, tier, options.get("broker", False))
    given = {name: value for name, value in options.items() if value} or False

    def request(session: Session) -> object:
        return session.id, session.serial, *outline, descriptions, rows, given

    messages = [b"" if job.body else job.message for job in jobs]
    reply = unpack(store.run("send/enqueue" if guarded else "send/accepted", request, messages, patience()))
    if reply[0] != "accepted":
        raise _refusal(*reply)
    _, placements, survivors = reply
    for index, survivor in survivors:
        jobs[index - 1].survivor = survivor
    return placements  # type: ignore[no-any-return]


def _without_duplicates(store: Store, jobs: Sequence[Job]) -> list[Job]:
    merging = {job.key["id"]: job for job in jobs if job.key and "merges" in job.key}
    for page in list(pages_of(list(merging))):
        for key_id in store.call("send/duplicates", [merging[each].key for each in page]):
            del merging[key_id]
    return [*(job for job in jobs if not (job.key and "merges" in job.key)), *merging.values()]


def unchanged_survivor(store: Store, key: dict[str, Any]) -> str | None:
    """The id of the task that a send with this key would be a duplicate of, and leave as it is."""
    return store.call("send/survivor", key, patience=()) or None


def check_guards(store: Store, jobs: Sequence[Job], patience: Patience, *, pending: int = 0) -> None:
    """Spends and checks the guards, and stores nothing. ``pending`` more tasks count toward ``max_backlog``."""
    bodies.check_room(store, sum((0 if job.body else len(job.message)) + JOB_OVERHEAD for job in jobs))
    pages = _demand_pages(_without_duplicates(store, jobs))
    for page in pages if pages[1:] else ():
        _call(store, patience, guarded=True, demands=page, pending=pending, dry_run=True)
    for page in pages:
        _call(store, patience, guarded=True, demands=page, pending=pending)


def enqueue(
    store: Store, jobs: Sequence[Job], patience: Patience, *, guarded: bool, broker: bool, dropped: Sequence[str] = ()
) -> list[Placement]:
    """Stores all of the jobs, or none if a guard or a full Redis refuses any. Placements come only with ``broker``."""
    for start in range(0, len(dropped) if not jobs else 0, PAGE_JOBS):
        _call(store, patience, guarded=False, dropped=dropped[start : start + PAGE_JOBS])
    if len(jobs) == 1 and len(jobs[0].message) <= bodies.LARGEST_INLINE:
        placements = _call(store, patience, guarded=guarded, jobs=jobs, broker=broker, dropped=dropped)
        return [Placement(*placement) for placement in placements]
    if not broker and len(jobs) > PAGE_JOBS:
        # Fewer tenants a page is less work for Redis, and only the order within a tenant matters.
        jobs = sorted(jobs, key=lambda job: job.lane.tenant)
    placements = []
    with bodies.set_aside(store, jobs, patience, insist=not guarded):
        pages = list(_pages(jobs)) if jobs else []
        if guarded and pages[1:]:
            check_guards(store, jobs, patience)
        for page in pages:
            placements += _call(
                store, patience, guarded=guarded and not pages[1:], jobs=page, broker=broker, dropped=dropped
            )
            dropped = ()
    return [Placement(*placement) for placement in placements]
