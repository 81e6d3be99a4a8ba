"""What waits, what runs and what each limit has left, kept in plain Python beside whichever scheduler is playing."""

import math
from bisect import insort
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .scenario import Code, Rate, Send, Terms
from .windows import ALGORITHMS, LATEST, Sliding

#: A worker may keep an outcome to itself for this long.
SETTLING = 10
#: A task that was claimed ahead starts within this time, or goes back. Outcomes may wait for it.
AHEAD = 50
#: No run of deaths fails a task sooner.
DELIVERIES = 3


@dataclass(eq=False)
class Job:
    number: int
    send: Send
    #: The sender's.
    code: Code
    sent_at: int
    stream: object = None
    #: "scheduled", "blocked" (by its key), "waiting", "claimed" (ahead), "running", "stranded" (on a dead worker),
    #: its final ``TaskState``, or "DUPLICATE".
    state: str = "scheduled"
    #: When it joined the back of its lane, and a serial number.
    place: tuple = ()
    #: When it last came back from a run, or its key let it go.
    back_at: float = -math.inf
    ended_at: float = math.inf
    runs: int = 0
    deaths: int = 0
    returns: int = 0
    revoked: bool = False
    #: The books cannot know whether it is still to run.
    doubtful: bool = False
    lane: tuple = ()
    #: When it was last claimed ahead, and the windows that it faced then.
    claimed_at: float = -math.inf
    claimed_under: frozenset = frozenset()
    #: Since it was last sent, it has stepped aside, and so does not expire.
    stepped_aside: bool = False
    has_expired: bool = False
    #: The time that its checkpoints have saved.
    done: int = 0
    duplicates: list = field(default_factory=list)

    def __post_init__(self):
        send = self.send
        self.rule = rule = self.code.tasks[send.task].key
        self.key = rule and (rule.name or send.task, send.tenant, send.user if rule.by == "user" else None)
        self.may_merge = bool(rule) and rule.kind != "ordered" and not send.linked
        self.due_at = self.sent_at + max(send.countdown, rule.quiet if rule else 0)
        self.lasts_until = self.sent_at + (send.expires or math.inf)
        #: The number of the send whose arguments it has.
        self.arguments_of = self.number

    @property
    def expires_at(self):
        return math.inf if self.stepped_aside else self.lasts_until

    @property
    def went_straight_in(self):
        """It joined its lane as it was sent, and has stayed there."""
        return not (self.runs or self.duplicates) and self.due_at == self.sent_at

    @property
    def is_open(self):
        return self.state.islower()

    def __str__(self):
        return f"job {self.number} ({self.send})"


class Gate(NamedTuple):
    id: tuple
    cap: int | None
    rate: Rate | None
    priced: bool = False


class Books:
    def __init__(self, code):
        self.code, self.jobs = code, []
        self.lanes = {}
        self.paused, self.set_tiers, self.set_limits, self.overrides = set(), {}, {}, defaultdict(dict)
        #: Slots in use, by gate. Those of dead workers may or may not have come back.
        self.running, self.stranded = Counter(), Counter()
        #: When each ``RetryAfter`` was raised, and when it ends.
        self.holds = defaultdict(list)
        #: For each key: its unfinished jobs and the failure that holds it, in order; and the last to have started.
        self.orders, self.latest_starts = defaultdict(list), {}
        self._windows, self._gates, self._openings = {}, {}, defaultdict(dict)

    def terms(self, tenant):
        if tenant is None:
            return Terms()
        tier = self.code.tiers[self.set_tiers.get(tenant) or tenant.partition("-")[0]]
        return replace(tier, **{name: value for name, (value, _) in self.overrides[tenant].items()})

    def terms_changed(self):
        self._gates.clear()
        self._openings.clear()

    def deploy(self, code):
        waiting, self.code, self.lanes = [job for lane in self.lanes.values() for job in lane], code, {}
        self.terms_changed()
        for job in waiting:
            self.file(job)

    def lane_of(self, send):
        by_user = any(self.code.limits[name].by == "user" for name in self.code.tasks[send.task].limits)
        return send.tenant, send.queue, send.task, send.priority, send.user if by_user else None

    def file(self, job):
        job.lane, job.state = self.lane_of(job.send), "waiting"
        insort(self.lanes.setdefault(job.lane, []), job, key=lambda each: each.place)

    def take(self, job, state):
        if job.state == "waiting":
            self.lanes[job.lane].remove(job)
            if not self.lanes[job.lane]:
                del self.lanes[job.lane]
        job.state = state

    def survivor(self, job):
        """The job that this one, which is being sent, is a duplicate of."""
        last = (
            next((each for each in reversed(self.orders[job.key]) if each.may_merge), None) if job.may_merge else None
        )
        return last if last and not last.revoked and (job.rule.until == "end" or not last.runs) else None

    def gates(self, job):
        """Those with a rate or a cap."""
        if job.lane not in self._gates:
            self._gates[job.lane] = [gate for gate in self._all_gates(job.send) if gate.cap or gate.rate]
        return self._gates[job.lane]

    def _all_gates(self, send):
        terms, queue, task = self.terms(send.tenant), self.code.queues.get(send.queue), self.code.tasks[send.task]
        yield Gate(("tenant", send.tenant), terms.cap, terms.rate)
        if queue:
            yield Gate(("queue", send.queue), queue.cap, queue.rate)
        if task.per_second:
            yield Gate(("task", send.task), None, Rate(((task.per_second, 1000),), "smooth"))
        for name in task.limits:
            limit = self.code.limits[name]
            group = limit.by and getattr(send, limit.by)
            value = self.set_limits.get((name, group)) or self.set_limits.get((name, None))
            rate = limit.rate and (replace(limit.rate, windows=value.windows) if value else limit.rate)
            yield Gate((name, group), limit.cap and (value or limit.cap), rate, limit.priced)

    def is_paused(self, send):
        return not self.paused.isdisjoint((("tenant", send.tenant), ("queue", send.queue), ("task", send.task)))

    def _window(self, gate, period):
        key = (gate.id, gate.rate.algorithm, period)
        if key not in self._windows:
            self._windows[key] = ALGORITHMS[gate.rate.algorithm](period)
        return self._windows[key]

    def opens_at(self, gate, cost, bound):
        """The earliest or the latest time at which the gate has room, if nothing else starts or ends."""
        if gate.cap and self.running[gate.id] + (bound == LATEST and self.stranded[gate.id]) >= gate.cap:
            return math.inf
        cost, known = cost if gate.priced else 1, self._openings[gate.id]
        if not (gate.rate and cost):
            return 0
        if (cost, bound) not in known:
            known[cost, bound] = max(
                self._window(gate, period).opens_at(limit, gate.rate.burst, cost, bound)
                for limit, period in gate.rate.windows
            )
        return known[cost, bound]

    def held_until(self, job):
        """The end of every ``RetryAfter`` that may touch the job."""
        if not self.holds:
            return 0
        keys = [gate.id for gate in self.gates(job)] + [(job.send.tenant, job.send.task)]
        return max((ends for key in keys for _, ends in self.holds.get(key, ())), default=0)

    def charge(self, job, now, admitted_at):
        """Returns the gates at which it holds a slot."""
        for gate in self.gates(job):
            cost = job.send.cost if gate.priced else 1
            for limit, period in gate.rate.windows if gate.rate and cost else ():
                window = self._window(gate, period)
                if admitted_at <= job.claimed_at and window not in job.claimed_under:
                    # A window counts nothing from before it was set. In the same millisecond, either came first.
                    window.reserve(now)
                else:
                    window.charge(limit, cost, now)
            self._openings[gate.id].clear()
        return self.occupy(job)

    def occupy(self, job):
        # A tier's and a queue's caps also count the tasks that started before there was a cap.
        slots = {("tenant", job.send.tenant), ("queue", job.send.queue), *(gate.id for gate in self.gates(job))}
        self.running.update(slots)
        return slots

    def reserve(self, job, now):
        """It is claimed ahead. Its rates may stay charged even if it never starts."""
        windows = set()
        for gate in self.gates(job):
            windows.update(self._window(gate, period) for _, period in (gate.rate.windows if gate.rate else ()))
            self._openings[gate.id].clear()
        job.claimed_at, job.claimed_under = now, frozenset(windows)
        for window in windows:
            if isinstance(window, Sliding):
                window.reserve(now + AHEAD)

    def correct(self, job, charged_at, now):
        """Its true cost takes the place of its estimate."""
        for gate in (gate for gate in self.gates(job) if gate.priced):
            for limit, period in gate.rate.windows:
                self._window(gate, period).correct(limit, job.send.cost, job.send.true_cost, charged_at, now)
            self._openings[gate.id].clear()
