"""A run's history, joined up: what was sent, each attempt at it, and which faults struck which attempts.

All processes and Redis are on one machine, so their times are of one clock.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Any

from .limits import LEASE


@dataclass(eq=False)
class Step:
    """One task of a family."""

    send: Any
    part: int
    id: str
    task: str
    #: The parts whose results it takes.
    after: list[int]
    retries: int = 0
    seconds: float = 0
    pages: int = 0
    deed: str | None = None
    user: str | None = None
    cost: int = 1
    #: In the order of their admission.
    attempts: list["Attempt"] = field(default_factory=list)

    @property
    def tenant(self):
        return self.send.tenant

    def tries(self, retries):
        return [each for each in self.attempts if each.retries == retries]

    @property
    def returned(self):
        return [each for each in self.attempts if each.how == "returned"]

    def __str__(self):
        return f"family {self.send.family} part {self.part} ({self.task} {self.id})"


@dataclass(eq=False)
class Attempt:
    id: str
    step: Step
    retries: int
    admitted: float
    worker: str
    pid: int
    tenant: str
    got: Any
    first_page: int
    last_page: int | None = None
    ended: float | None = None
    #: "returned", "retried", or the reason of the abort signal that stopped it.
    how: str | None = None
    #: A time by which Redis knew that it was over.
    settled: float = inf

    def __str__(self):
        return f"{self.step} on {self.worker} at {self.admitted:.3f}"


class Facts:
    def __init__(self, events):
        self._events = defaultdict(list)
        for event in events:
            self._events[event.kind].append(event)
        self._steps = {(send.family, step["part"]): Step(send, **step) for send in self("send") for step in send.steps}
        self.steps = list(self._steps.values())
        self.by_id = {}
        # A task can start before its sender has noted it, so a history that is still growing may have strangers.
        self.strangers = [start for start in self("start") if (start.family, start.part) not in self._steps]
        for start in sorted(self("start"), key=lambda start: start.admitted):
            if step := self._steps.get((start.family, start.part)):
                facts = (start.retries, start.admitted, start.worker, start.pid, start.tenant, start.got, start.page)
                step.attempts.append(Attempt(start.attempt, step, *facts))
                self.by_id[start.attempt] = step.attempts[-1]
        self.attempts = [attempt for step in self.steps for attempt in step.attempts]
        for end in self("end"):
            if attempt := self.by_id.get(end.attempt):
                attempt.ended, attempt.how, attempt.last_page = end.at, end.how, end.page
        for seen in self("settled"):
            for attempt in filter(None, map(self.by_id.get, seen.attempts)):
                attempt.settled = min(attempt.settled, seen.at)

    def __call__(self, kind):
        return self._events[kind]

    def before(self, step):
        return [self._steps[step.send.family, part] for part in step.after]

    @cached_property
    def results(self):
        """The state and value that each task id had at the end."""
        return {key: value for event in self("results") for key, value in event.results.items()}

    @cached_property
    def _revoking(self):
        return {event.family for event in self("revoking")}

    def may_be_cancelled(self, send):
        return send.family in self._revoking or send.fate == "fails"

    # What struck an attempt

    def kills(self, attempt):
        """The deaths of its process while Redis may have counted it as running."""
        return [
            kill
            for kill in self("killed")
            if kill.worker == attempt.worker
            and kill.child in (None, attempt.pid)
            and attempt.settled > kill.began
            and (kill.child is None or not self._was_followed(attempt, kill))
        ]

    def _was_followed(self, attempt, kill):
        """A child that has begun another task has reported this one."""
        return any(each.pid == kill.child and each.admitted > attempt.admitted for each in self("start"))

    @cached_property
    def _silences(self):
        return [each for each in self("paused") + self("hung") if each.until - each.began > LEASE / 2]

    def silences(self, attempt):
        """The times when its worker could have lost its lease. That can still happen until it has renewed."""
        return [
            silence
            for silence in self._silences
            if silence.worker == attempt.worker
            and attempt.admitted < silence.until + LEASE / 2
            and attempt.settled > silence.began
        ]

    def losses(self, attempt):
        """The losses of Redis's writes that may have taken the attempt's start or end."""
        return [loss for loss in self("lost writes") if attempt.admitted <= loss.until and attempt.settled > loss.began]

    def is_struck(self, attempt):
        return bool(self.kills(attempt) or self.silences(attempt) or self.losses(attempt))

    def is_lost_write(self, began, until):
        """Whether Redis may have lost a write that was made between these times."""
        return any(began <= loss.until and until >= loss.began for loss in self("lost writes"))

    def may_have_lost_sequel(self, attempt):
        """Whether Redis may have lost the retry, link or result that the attempt wrote as it ended."""
        return any(attempt.ended and attempt.ended <= loss.until for loss in self.losses(attempt))
