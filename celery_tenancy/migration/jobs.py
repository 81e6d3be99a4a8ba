"""Moving format 1's jobs. It takes Python, because a job's new lane depends on its message and on the app."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass
from typing import Any

from ..sending.backlog import rank_of
from ..store import bodies
from ..store.backlog import LaneSpec
from ..store.connection import Store, unpack
from ..store.messages import Envelope
from ..store.retries import ONCE_MORE
from . import old

_random = random.SystemRandom()


@dataclass
class _OldJob:
    number: str
    queue: str
    #: Its lane's record, or False if it has ended and is owed a result.
    lane: Any
    tier: str | bool
    #: In milliseconds.
    age: float
    size: int
    message: bytes
    body: str | None = None


def _priority(message: bytes) -> Any:
    try:
        return Envelope.unpack(message).properties.get("priority") if message else None
    except Exception:
        # It is moved as it is. The worker that claims it fails it, with the cause.
        return None


def _new_lane(app: Any, job: _OldJob) -> LaneSpec:
    lane, rank = job.lane, rank_of(app, _priority(job.message), job.queue)
    groups = tuple(lane["groups"]) if lane.get("groups") else False
    return LaneSpec(lane["task"], lane["tenant"], job.tier, job.queue, False, rank, lane.get("shape", False), groups)


def move_page(app: Any, store: Store, lease: float | None) -> bool:
    """Returns whether there may be more. With a ``lease``, it also takes back the jobs of dead workers."""
    request = (_random.randrange(2**31), round(lease * 1000) if lease else False, bodies.LARGEST_INLINE)
    rows, *messages = store.run("migrate/peek", request)
    jobs = [_OldJob(*(*row, message)) for row, message in zip(unpack(rows), messages, strict=True)]
    if not jobs:
        return False
    for job in jobs:
        if job.size > bodies.LARGEST_INLINE:
            job.message = old.message(store, job.number)
    lanes: dict[LaneSpec, int] = {}
    # Format 1 kept a tenant's tier with its jobs, so it is at least as new as they are.
    asked_at = time.monotonic() - min(job.age for job in jobs) / 1000
    indexes = [job.lane and lanes.setdefault(_new_lane(app, job), len(lanes) + 1) for job in jobs]
    with bodies.set_aside(store, jobs, lambda: ONCE_MORE, insist=True):
        moves = [
            (job.number, job.queue, job.lane and job.lane["id"], index, job.body or False)
            for job, index in zip(jobs, indexes, strict=True)
        ]
        store.call("migrate/move", ([lane._replace(resolved_at=asked_at).describe() for lane in lanes], moves))
    for body in filter(None, (job.body for job in jobs)):
        # Another caller may have moved its job first.
        store.call("send/unstage", (body,))
    return True
