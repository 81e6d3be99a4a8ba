"""What ``Tenancy`` reports of single tasks and of the past. Times are in seconds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import TypeVar

from .reports import TaskStatus

T = TypeVar("T")

#: The upper bounds of the histograms' buckets.
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, math.inf)


class Page(list[T]):
    """One page of a listing. Pass ``next`` as ``after=`` until it is None: a short page may not be the last."""

    def __init__(self, items: Iterable[T] = (), following: str | None = None) -> None:
        super().__init__(items)
        self.next = following


@dataclass(frozen=True, kw_only=True)
class TaskInfo(TaskStatus):
    """A task that waits, is scheduled or runs. It also has the fields of ``TaskStatus``."""

    sent_at: datetime
    started_at: datetime | None
    #: None if the broker holds the message.
    argsrepr: str | None
    kwargsrepr: str | None


@dataclass(frozen=True)
class FailedTask:
    """A task that has failed for good."""

    id: str
    task: str
    tenant: str | None
    queue: str
    sent_at: datetime
    failed_at: datetime
    #: The name of the exception's class.
    error: str
    #: These four are None under ``keep_failed=False``.
    error_text: str | None
    traceback: str | None
    argsrepr: str | None
    kwargsrepr: str | None
    can_replay: bool
    #: It holds back the later tasks of its ``Ordered`` key.
    holds_key: bool


@dataclass(frozen=True)
class FailureGroup:
    """How many failures are kept for one error, task and queue."""

    error: str
    task: str
    queue: str
    count: int


@dataclass(frozen=True)
class Usage:
    """What one tenant used of one task on one day."""

    tenant: str | None
    task: str
    #: In UTC.
    day: date
    #: Every attempt that started and whose end a worker reported, whatever that end was.
    runs: int
    #: Final failures.
    failures: int
    seconds: float
    #: By the name of each of the task's rate limits.
    costs: dict[str, float]


@dataclass
class Histogram:
    """Durations, counted in buckets. ``total`` is their sum."""

    #: For each of ``BUCKETS``, how many values fell in it.
    counts: list[int] = field(default_factory=lambda: [0] * len(BUCKETS))
    total: float = 0

    def __add__(self, other: Histogram) -> Histogram:
        return Histogram(
            [one + two for one, two in zip(self.counts, other.counts, strict=True)], self.total + other.total
        )

    def quantile(self, part: float) -> float | None:
        """Estimated within its bucket, as Prometheus does. None if there are no values."""
        left, lower = part * sum(self.counts), 0.0
        for upper, count in zip(BUCKETS, self.counts, strict=True):
            if count and left <= count:
                return lower if upper == math.inf else lower + (upper - lower) * left / count
            left, lower = left - count, upper
        return None


@dataclass
class Timings:
    """What one tier's tasks did in one queue."""

    queue: str
    #: Empty for tasks that have none.
    tier: str
    #: The start of the minute or hour that it covers. None for all time.
    at: datetime | None = None
    starts: int = 0
    failures: int = 0
    worker_wait: Histogram = field(default_factory=Histogram)
    limit_wait: Histogram = field(default_factory=Histogram)
    run: Histogram = field(default_factory=Histogram)


@dataclass(frozen=True)
class Action:
    """One change that an operator made."""

    at: datetime
    user: str
    action: str
    #: The tenant that it concerned alone, if any.
    tenant: str | None
    details: dict[str, str]


@dataclass(frozen=True)
class WorkerInfo:
    """A live worker."""

    hostname: str
    queues: list[str]
    backlog: str
