"""Finding failures in the indexes that ``lib/failures.lua`` keeps, without reading those that cannot match."""

from __future__ import annotations

import hashlib
import heapq
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..model.history import FailureGroup
from ..model.scopes import Scope
from .connection import Store

#: The lengths of a time, and of the digest of a task's id, in the indexes that are sorted by text.
TIME_DIGITS, ID_DIGITS = 16, 12
#: How many entries one read takes in all, and at least of each prefix.
MOST_ENTRIES, FEWEST_ENTRIES = 300, 10


class Filter(NamedTuple):
    scope: Scope = Scope()
    error: str | None = None
    #: Times of failures, in microseconds by Redis's clock.
    since: int | None = None
    before: int | None = None
    #: Only failures with these task ids, or of these jobs.
    ids: Collection[str] = ()
    jobs: Sequence[str] = ()


class Entry(NamedTuple):
    at: int
    job: bytes


def groups(store: Store, scope: Scope) -> list[FailureGroup]:
    found, bound = [], "-"
    while bound:
        rows, bound = store.call("manage/failure_groups", (scope.tenant or False, bound))
        found += [FailureGroup(*row) for row in rows]
    wanted = [each for each in found if scope.task in (None, each.task) and scope.queue in (None, each.queue)]
    return sorted(wanted, key=lambda each: (-each.count, each.error, each.task, each.queue))


def _by_time(store: Store, key: str, since: int, before: int, oldest_first: bool) -> Iterator[Entry]:
    while True:
        bounds = (f"({since}", f"({before}") if oldest_first else (f"({before}", f"({since}")
        with store.client() as client:
            rows = client.zrange(
                key, *bounds, desc=not oldest_first, byscore=True, withscores=True, offset=0, num=MOST_ENTRIES
            )
        yield from (Entry(int(at), job) for job, at in rows)
        if len(rows) < MOST_ENTRIES:
            return
        since, before = (int(rows[-1][1]), before) if oldest_first else (since, int(rows[-1][1]))


def _by_prefix(
    store: Store, key: str, prefixes: Sequence[bytes], since: int, before: int, oldest_first: bool
) -> Iterator[Entry]:
    """The members with one prefix are in order of time, so this merges them."""
    size = max(MOST_ENTRIES // (len(prefixes) or 1), FEWEST_ENTRIES)

    def ends(prefix: bytes) -> list[bytes]:
        low, high = (b"(%b%0*d" % (prefix, TIME_DIGITS, at) for at in (since + 1, before))
        return [low, high] if oldest_first else [high, low]

    def read(ranges: Sequence[Sequence[bytes]]) -> list[list[bytes]]:
        with store.client() as client:
            pipeline = client.pipeline(transaction=False)
            for start, end in ranges:
                pipeline.zrange(key, start, end, desc=not oldest_first, bylex=True, offset=0, num=size)
            return list(pipeline.execute())

    def follow(prefix: bytes, members: list[bytes]) -> Iterator[Entry]:
        while members:
            tails = (member.removeprefix(prefix) for member in members)
            yield from (Entry(int(tail[:TIME_DIGITS]), tail[TIME_DIGITS:]) for tail in tails)
            members = read([(b"(" + members[-1], ends(prefix)[1])])[0] if len(members) == size else []

    return heapq.merge(*map(follow, prefixes, read([ends(each) for each in prefixes])), reverse=not oldest_first)


def _next_time(store: Store) -> int:
    with store.client() as client:
        return (
            int(max((at for _, at in client.zrange(f"{store.prefix}failed", -1, -1, withscores=True)), default=0)) + 1
        )


def jobs(store: Store, wanted: Filter, oldest_first: bool) -> Iterator[bytes]:
    """The jobs whose failures may match, from the narrowest index. It leaves out those that fail meanwhile."""
    tenant, queue, task = wanted.scope
    suffix = f":{tenant}" if tenant else ""
    before = wanted.before or (_next_time(store) if oldest_first else 10**TIME_DIGITS - 1)
    span = (min(wanted.since or 0, before - 1), before, oldest_first)
    if wanted.jobs:
        return (each.encode() for each in wanted.jobs)
    if wanted.ids:
        digests = (hashlib.sha1(each.encode(errors="surrogatepass"), usedforsecurity=False) for each in wanted.ids)
        prefixes = list({each.hexdigest()[:ID_DIGITS].encode() for each in digests})
        entries = _by_prefix(store, f"{store.prefix}failed_ids", prefixes, *span)
    elif wanted.error or queue or task:
        matches = (each for each in groups(store, wanted.scope) if wanted.error in (None, each.error))
        prefixes = [f"{each.error}\0{each.task}\0{each.queue}\0".encode() for each in matches]
        entries = _by_prefix(store, f"{store.prefix}failed_groups{suffix}", prefixes, *span)
    else:
        entries = _by_time(store, f"{store.prefix}failed{suffix}", *span)
    return (entry.job for entry in entries)
