"""A worker's side of the store: claims, leases, notices and checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .link import Call, Link, endlessly, unpack
from .policy import Policy

#: The scripts' stand-in for "never", in milliseconds.
NEVER = 1e14

#: Job, ticket, outcome, runtime in milliseconds or False, and a detail that depends on the outcome.
Settlement = tuple[str, str, str, float | bool, object]


class Grant(NamedTuple):
    """A worker's right to run one job once."""

    worker: str
    job: str
    ticket: str
    queue: str
    tenant: str
    tier: str


class News(NamedTuple):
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
    news: News


def claim(
    link: Link,
    *,
    worker: str,
    policy: str,
    serial: int,
    slots: int,
    queues: Sequence[tuple[str, float, float]],
    settlements: Sequence[Settlement],
) -> Call:
    return link.prepare("claim", (worker, policy, serial, slots, queues, settlements))


def claimed(call: Call, worker: str) -> tuple[list[Claim], float | None, News]:
    """The wait is in milliseconds, and None if Redis does not know this worker."""
    summary, *messages = call.reply()
    rows, wait, *news = unpack(summary)
    claims = [
        Claim(Grant(worker, *row[:5]), row[5], row[6], message) for row, message in zip(rows, messages, strict=True)
    ]
    return claims, None if wait is False else wait, News(*news)


def start(
    link: Link,
    *,
    worker: str,
    policy: str,
    longest: float,
    offers: Sequence[tuple[str, str, str]],
    settlements: Sequence[Settlement],
) -> Call:
    return link.prepare("start", (worker, policy, longest * 1000, offers, settlements))


def answers(call: Call) -> tuple[list[list[Any]], News]:
    rows, *news = unpack(call.reply())
    return rows, News(*news)


def renew(
    link: Link, *, worker: str, lease: float, policy: Policy, hostname: str, queues: Sequence[str], backlog: str
) -> Renewal:
    """A lease of 0 gives back whatever the worker holds, and leaves."""
    record = {"policy": policy.digest, "hostname": hostname, "queues": queues, "backlog": backlog}
    request = (worker, round(lease * 1000), record)
    reply = link.call("renew", request) or link.call("renew", request, [policy.text])
    held, wait, version, has_endings, pauses = reply
    return Renewal(held, wait / 1000, version or None, News((), pauses, has_endings))


def notices(link: Link, worker: str, quiet: float) -> Iterator[str | None]:
    """Yields "subscribed", then each notice; None after ``quiet`` seconds without one. Ends on an outage."""
    with link.client() as client, client.pubsub() as subscription:
        subscription.subscribe(f"{link.prefix}worker:all", f"{link.prefix}worker:{worker}")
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


def save_checkpoint(link: Link, grant: Grant, checkpoint: bytes, *, insist: bool) -> str:
    """Returns "saved", "revoked" (saved, too) or "lease-lost"."""
    request = (grant.worker, grant.ticket, grant.job)
    return str(link.call("checkpoint", request, [checkpoint], endlessly() if insist else (0,)))


def load_checkpoint(link: Link, task_id: str) -> bytes | None:
    with link.client() as client:
        return client.get(f"{link.prefix}checkpoint:{task_id}")  # type: ignore[no-any-return]
