"""A worker's side of the store: claims, leases, notices and checkpoints."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..model.outcomes import Outcome
from .connection import Call, Store, pack, unpack
from .policy import Policy
from .retries import endlessly

#: The scripts' stand-in for "never", in milliseconds.
NEVER = 1e14


class Settlement(NamedTuple):
    job: str
    ticket: str
    outcome: Outcome
    #: In milliseconds. None if the task did not start.
    runtime: float | None = None
    #: For how long it had its slot, in milliseconds.
    occupied: float = 0


def _settlements(settlements: Sequence[Settlement]) -> list[tuple[object, ...]]:
    return [
        (job, ticket, type(outcome).__name__, runtime or False, vars(outcome) or False, occupied)
        for job, ticket, outcome, runtime, occupied in settlements
    ]


@dataclass
class Registration:
    """What a worker tells the store about itself."""

    id: str
    hostname: str
    policy: Policy
    backlog: str
    queues: Sequence[str] = ()
    #: A queue is served only while all before it have nothing to start.
    strict_order: bool = False


class Grant(NamedTuple):
    """A worker's right to run one job once."""

    worker: str
    job: str
    ticket: str
    queue: str
    tenant: str
    tier: str
    #: In milliseconds, by Redis's clock.
    admitted_at: float
    #: The milliseconds that it had waited for a worker, and before that for a limit.
    worker_wait: float = 0
    limit_wait: float = 0
    #: How often the task has raised ``RetryAfter``.
    postponed: int = 0


class Announcements(NamedTuple):
    """What happened in a script, for the worker to announce."""

    #: Task, tenant, limit, group and wait in milliseconds.
    holds: Sequence[tuple[str, str, str | bool, str | bool, float]] = ()
    #: Queue, and the task whose failure paused it.
    pauses: Sequence[tuple[str, str]] = ()
    has_endings: bool = False


class Claim(NamedTuple):
    grant: Grant
    #: Empty if it is under the key ``body``.
    message: bytes
    #: The task's limits changed since the send: the job is to be filed again, not run.
    stale: bool = False
    redelivered: bool = False
    #: A suspect of a worker's death, which is to run with no other task beside it.
    alone: bool = False
    body: str | None = None
    #: The task's id, if its message came with a duplicate.
    renamed: str | None = None
    preemptible: bool = False


class Claimed(NamedTuple):
    claims: list[Claim]
    #: How many of the first claims may wait for a slot.
    short: int
    #: For their tenants: how much of the pool those may fill.
    parts: dict[str, float]
    #: Milliseconds until there may be more to do. None if Redis does not know this worker.
    wait: float | None
    #: Redis has this worker down as idle, and will wake it rather than another.
    asleep: bool
    announcements: Announcements


class Renewal(NamedTuple):
    #: Ticket, job, and whether it is revoked.
    held: list[tuple[str, str, bool]]
    #: The tickets of running attempts that are no longer this worker's.
    lost: list[str]
    #: The tickets of those that have been asked to step aside.
    preempted: list[str]
    wait: float
    version_to_apply: str | None
    announcements: Announcements


def claim(
    store: Store, *, worker: Registration, serial: int, slots: int, settlements: Sequence[Settlement], ahead: int = 0
) -> Call:
    return store.prepare("worker/claim", (worker.id, serial, slots, ahead, _settlements(settlements)))


def claimed(call: Call, worker: str, serial: int = 0) -> Claimed:
    summary, *messages = call.reply()
    rows, short, parts, wait, asleep, *announcements = unpack(summary)
    claims = []
    for index, (job, *granted, notes) in enumerate(rows):
        granted.append(notes.pop("postponed", 0) if notes else 0)
        grant = Grant(worker, job, f"{serial}.{index}", *granted)
        claims.append(Claim(grant, messages[index], **notes) if notes else Claim(grant, messages[index]))
    return Claimed(claims, short, parts or {}, None if wait is False else wait, asleep, Announcements(*announcements))


def start(
    store: Store,
    *,
    worker: Registration,
    longest: float,
    offers: Sequence[tuple[str, str, str]],
    slots: int,
    settlements: Sequence[Settlement],
) -> Call:
    return store.prepare("worker/start", (worker.id, longest * 1000, offers, slots, _settlements(settlements)))


def answers(call: Call) -> tuple[list[list[Any]], Announcements]:
    rows, *announcements = unpack(call.reply())
    return rows, Announcements(*announcements)


def renew(store: Store, worker: Registration, *, lease: float, running: Sequence[tuple[str, str]] = ()) -> Renewal:
    """A lease of 0 gives back whatever the worker holds, and leaves. ``running`` has each attempt's job and ticket."""
    queues = list(worker.queues) if worker.strict_order else sorted(worker.queues)
    record = {"policy": worker.policy.digest, "hostname": worker.hostname, "queues": queues, "backlog": worker.backlog}
    group = hashlib.sha256(pack((worker.policy.digest, queues, worker.strict_order))).hexdigest()[:12]
    request = (worker.id, round(lease * 1000), group, worker.strict_order, record, running)
    reply = store.call("worker/renew", request) or store.call("worker/renew", request, [worker.policy.text])
    held, lost, preempted, wait, version, has_endings, pauses = reply
    return Renewal(held, lost, preempted, wait / 1000, version or None, Announcements((), pauses, has_endings))


def notices(store: Store, worker: str, quiet: float) -> Iterator[str | None]:
    """Yields "subscribed", then each notice; None after ``quiet`` seconds without one. Ends on an outage."""
    with store.client() as client, client.pubsub() as subscription:
        subscription.subscribe(f"{store.prefix}worker:all", f"{store.prefix}worker:{worker}")
        awaiting_pong = False
        while True:
            message = subscription.get_message(timeout=quiet)
            if message is None:
                if awaiting_pong:
                    return
                subscription.ping()
                yield None
            elif message["type"] == "message":
                yield message["data"].decode()
            elif message["type"] == "subscribe":
                yield "subscribed"
            awaiting_pong = message is None


def save_checkpoint(store: Store, grant: Grant, checkpoint: bytes, *, insist: bool) -> str:
    """Returns "saved", "revoked" (saved, too) or "lease-lost"."""
    request = (grant.worker, grant.ticket, grant.job)
    return str(store.call("worker/checkpoint", request, [checkpoint], endlessly() if insist else (0,)))


def report_cost(store: Store, grant: Grant, limit: str, cost: float, *, insist: bool) -> None:
    request = (grant.worker, grant.ticket, grant.job, limit, cost)
    store.call("worker/cost", request, patience=endlessly() if insist else (0,))


def preempt(store: Store, worker: str, queues: Sequence[str]) -> float:
    """``queues`` are those in which it runs preemptible tasks. Returns the seconds after which to call again."""
    return float(store.call("worker/preempt", (worker, queues))) / 1000


def load_checkpoint(store: Store, grant: Grant) -> bytes | None:
    with store.client() as client:
        return client.get(f"{store.prefix}checkpoint:{grant.job}")  # type: ignore[no-any-return]
