"""A worker's side of the store: claims, leases, notices and checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..model.outcomes import Outcome
from .connection import Call, Store, endlessly, unpack
from .policy import Policy

#: The scripts' stand-in for "never", in milliseconds.
NEVER = 1e14


class Settlement(NamedTuple):
    job: str
    ticket: str
    outcome: Outcome
    #: In milliseconds. None if the task did not start.
    runtime: float | None = None


def _settlements(settlements: Sequence[Settlement]) -> list[tuple[object, ...]]:
    return [
        (job, ticket, type(outcome).__name__, runtime or False, vars(outcome))
        for job, ticket, outcome, runtime in settlements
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


class Announcements(NamedTuple):
    """What happened in a script, for the worker to announce."""

    #: Task, tenant, limit, group and wait in milliseconds.
    holds: Sequence[tuple[str, str, str | bool, str | bool, float]] = ()
    #: Queue, and the task whose failure paused it.
    pauses: Sequence[tuple[str, str]] = ()
    has_endings: bool = False


class Claim(NamedTuple):
    grant: Grant
    weight: float
    #: The task's limits changed since the send: the job is to be filed again, not run.
    stale: bool
    message: bytes


class Renewal(NamedTuple):
    #: Ticket, job, and whether it is revoked.
    held: list[tuple[str, str, bool]]
    wait: float
    version_to_apply: str | None
    announcements: Announcements


def claim(
    store: Store,
    *,
    worker: Registration,
    serial: int,
    slots: int,
    queues: Sequence[tuple[str, float, float]],
    settlements: Sequence[Settlement],
) -> Call:
    return store.prepare("claim", (worker.id, worker.policy.digest, serial, slots, queues, _settlements(settlements)))


def claimed(call: Call, worker: str) -> tuple[list[Claim], float | None, Announcements]:
    """The wait is in milliseconds, and None if Redis does not know this worker."""
    summary, *messages = call.reply()
    rows, wait, *announcements = unpack(summary)
    claims = [
        Claim(Grant(worker, *granted), weight, stale, message)
        for (*granted, weight, stale), message in zip(rows, messages, strict=True)
    ]
    return claims, None if wait is False else wait, Announcements(*announcements)


def start(
    store: Store,
    *,
    worker: Registration,
    longest: float,
    offers: Sequence[tuple[str, str, str]],
    settlements: Sequence[Settlement],
) -> Call:
    return store.prepare("start", (worker.id, worker.policy.digest, longest * 1000, offers, _settlements(settlements)))


def answers(call: Call) -> tuple[list[list[Any]], Announcements]:
    rows, *announcements = unpack(call.reply())
    return rows, Announcements(*announcements)


def renew(store: Store, worker: Registration, *, lease: float) -> Renewal:
    """A lease of 0 gives back whatever the worker holds, and leaves."""
    record = {
        "policy": worker.policy.digest,
        "hostname": worker.hostname,
        "queues": worker.queues,
        "backlog": worker.backlog,
    }
    request = (worker.id, round(lease * 1000), record)
    reply = store.call("renew", request) or store.call("renew", request, [worker.policy.text])
    held, wait, version, has_endings, pauses = reply
    return Renewal(held, wait / 1000, version or None, Announcements((), pauses, has_endings))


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
    return str(store.call("checkpoint", request, [checkpoint], endlessly() if insist else (0,)))


def load_checkpoint(store: Store, grant: Grant) -> bytes | None:
    with store.client() as client:
        job = client.hget(f"{store.prefix}jobs", grant.job)
        return job and client.get(f"{store.prefix}checkpoint:{unpack(job)['id']}")  # type: ignore[no-any-return]
