"""What ``Tenancy`` reports. Times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from .text import span


class TaskState(str, Enum):
    """Where a task is in its life."""

    PENDING = "PENDING"
    SCHEDULED = "SCHEDULED"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    SCHEDULED_FOR_RETRY = "SCHEDULED_FOR_RETRY"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class TaskStatus:
    """Where one task is, and why it waits."""

    id: str
    task: str
    state: TaskState
    tenant: str | None
    queue: str
    reason: str | None = None
    limit: str | None = None
    #: A shortened form of the group that the limit holds back.
    group: str | None = None
    countdown: float | None = None

    def describe(self) -> str:
        """The state and the reason in words, such as "waiting for a free worker in queue celery"."""
        time_left = f" {span(self.countdown)}" if self.countdown else ""
        limit = f"limit {self.limit}" + (f" (group {self.group})" if self.group else "")
        paused = ", ".join(part.replace(":", " ", 1) for part in (self.limit or "").split(", "))
        return {
            None: self.state.lower().replace("_", " "),
            "queued": f"waiting for a free worker in queue {self.queue}",
            "countdown": f"waiting{time_left} for its {'countdown' if self.state == 'SCHEDULED' else 'retry'}",
            "rate-limit": f"waiting{time_left} for {limit}",
            "concurrency": f"waiting for a free slot under {limit}",
            "retry-after": f"waiting{time_left} after a RetryAfter" + (f" on {limit}" if self.limit else ""),
            "paused": f"waiting because {paused} is paused",
            "no-worker": f"waiting because no worker serves it in queue {self.queue}",
            "ordered": "waiting behind an earlier task with its key, which may have failed and hold the key",
            "unique": "waiting for the task with its key to end",
            "debounce": f"waiting{time_left} for sends to stop"
            if time_left
            else "waiting for the task with its key to end",
        }[self.reason]


@dataclass(frozen=True)
class Counts:
    #: Due to start, whether ``runnable`` or ``held`` by a limit or a pause.
    waiting: int
    runnable: int
    held: int
    #: Waiting for a countdown or an eta.
    scheduled: int
    running: int


@dataclass(frozen=True)
class TenantInfo(Counts):
    """One tenant's tier, its counts of tasks, and what operators have set for it."""

    id: str
    tier: str | None
    weight: float
    paused: bool
    draining: bool
    #: Why its oldest waiting task waits.
    reason: str | None
    oldest_wait: float
    #: Worker time used lately; it fades over about a minute.
    usage: float
    overrides: dict[str, str | float | None]
    #: The time left of each override that was given a ``ttl``.
    override_ttls: dict[str, float]

    def describe_overrides(self) -> str:
        ends = {field: f" for {span(left)}" for field, left in self.override_ttls.items()}
        return ", ".join(f"{field}={value or 'none'}{ends.get(field, '')}" for field, value in self.overrides.items())


@dataclass(frozen=True)
class QueueInfo(Counts):
    """One Celery queue, with its counts of tasks and workers."""

    name: str
    paused: bool
    #: The task whose failure paused it, under ``pause_on_error``.
    paused_by: str | None
    draining: bool
    oldest_wait: float
    workers: int
    #: By tier; the empty name is for tasks that have none.
    tiers: dict[str, Counts]


@dataclass(frozen=True)
class PauseInfo:
    """A scope that is paused or draining. A tenant, queue or task of None means any."""

    tenant: str | None
    queue: str | None
    task: str | None
    paused: bool
    draining: bool
    #: The task whose failure paused it, under ``pause_on_error``.
    paused_by: str | None


@dataclass(frozen=True)
class LimitInfo:
    """A limit as the code declares it, and the value that an operator has set instead."""

    name: str
    #: A shortened form of the group, if the row is for one group.
    group: str | None
    declared: str | None
    override: str | None


@dataclass(frozen=True)
class SlotFailure:
    index: int
    cycle_number: int
    tries: int
    error: str


@dataclass(frozen=True)
class SlotInfo:
    """A slot processor's progress and failures."""

    name: str
    #: The next slot to run, of ``total``.
    index: int
    total: int
    cycle_number: int
    #: How long that slot has been due.
    lag: float
    #: Items in this cycle so far.
    processed: int
    started: bool
    running: bool
    paused: bool
    finished: bool
    retrying: list[SlotFailure]
    failed: list[SlotFailure]
    #: How long ago a worker last had a tick for it.
    last_tick: float | None


@dataclass(frozen=True)
class Finding:
    """Something that ``doctor`` found, and what to do about it."""

    #: "error" if work is, or can be, lost or stuck; else "warning", or "info" if nothing is wrong.
    level: str
    problem: str
    remedy: str
