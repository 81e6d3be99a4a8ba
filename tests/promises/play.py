"""Playing a scenario on a fleet: the real one, or the reference."""

import heapq
import itertools
import math
from dataclasses import dataclass, field
from functools import partial

from .books import Books, Job
from .scenario import Code, Wait

#: A task may put itself back this often. After that it pauses, a step longer each time, and goes to the back.
FREE_RETURNS, PAUSE_STEP = 3, 10
#: No run of deaths fails a task sooner.
DELIVERIES = 3


@dataclass(eq=False)
class Machine:
    """A worker, as the scenario sees it."""

    queues: tuple
    slots: int
    code: Code
    runs: list = field(default_factory=list)


@dataclass(eq=False)
class Run:
    job: Job
    machine: Machine
    at: int
    code: Code
    slots: set
    ended_at: float = math.inf


class Play:
    """Its public methods are a scenario's actions. Each changes the fleet and the books alike."""

    def __init__(self, scenario, fleet, judge=None):
        self.scenario, self.fleet, self.judge = scenario, fleet, judge
        self.books, self.senders_code = Books(scenario.code), scenario.code
        self.now, self.runs, self.machines, self.log = 0, [], [], []
        #: Until then, a wake-up may go to a frozen worker.
        self.frozen_until = 0
        self.streams_ended_at = None
        self.has_stranded = False
        self._events, self._serials, self._open = [], itertools.count(), {}

    def _at(self, moment, call, *details):
        heapq.heappush(self._events, (moment, next(self._serials), partial(call, *details)))

    def to_the_end(self, deadline=math.inf):
        """Stops at the deadline, or once nothing is left to do or to wait for."""
        for queues, slots in self.scenario.workers:
            self.join(queues, slots)
        for moment, name, *details in self.scenario.actions:
            self._at(moment, self._act, name, details)
        if self.scenario.horizon:
            self._at(self.scenario.horizon, self._end_streams)
        while True:
            while self._events and self._events[0][0] <= self.now:
                heapq.heappop(self._events)[2]()
            self.fleet.work(self)
            if not (self._events or self._open):
                return self
            then = max(min(self.fleet.due_at(self), self._events[0][0] if self._events else math.inf), self.now)
            if self.judge:
                self.judge.on_pause(self, min(then, deadline))
            if then > deadline or then == math.inf:
                return self
            self.now = then
            self.fleet.move_to(then)

    def _act(self, name, details):
        if name not in ("send", "stream"):
            # So that Redis knows all that the books do.
            self.fleet.work(self, at_once=True)
            self.log.append((self.now, name, *details))
        getattr(self, name)(*details)

    # Runs

    def begin(self, job, machine, at):
        """The fleet calls this."""
        self.log.append((at, "start", job))
        job.lane = self.books.lane_of(job.send)
        if self.judge:
            self.judge.on_start(self, job, machine, at)
        self.books.take(job, "running")
        run = Run(job, machine, at, self.books.code, self.books.charge(job, at))
        job.runs += 1
        self.runs.append(run)
        machine.runs.append(run)
        self._at(self.now + job.send.takes + self.fleet.overhead, self._finish, run)
        return run

    def _vacate(self, run):
        run.machine.runs.remove(run)
        run.ended_at = run.job.back_at = self.now
        self.books.running.subtract(run.slots)

    def _finish(self, run, ending=None):
        job, books = run.job, self.books
        if run not in run.machine.runs:
            return
        ending = ending or [*job.send.endings[job.runs - 1 : job.runs], "complete"][0]
        if isinstance(ending, Wait) and run.code is not books.code:
            ending = "complete"
        self._vacate(run)
        self.log.append((self.now, ending, job))
        self.fleet.end(run, ending)
        if ending in ("complete", "fail") or job.revoked:
            self._close(job, {"complete": "COMPLETED", "fail": "FAILED"}.get(ending, "CANCELLED"))
            return
        if isinstance(ending, Wait):
            gate = next((gate.id for gate in books.gates(job) if gate.id[0] == ending.limit), None)
            for key in [gate] if gate else [(job.send.tenant, job.send.task), (job.lane, books.code is job.code)]:
                books.holds[key].append((self.now, self.now + ending.milliseconds))
        if ending == "reject" or isinstance(ending, Wait):
            job.returns += 1
            pause = max(job.returns - FREE_RETURNS, 0) * PAUSE_STEP
            if pause or ending == "reject":
                job.place = (self.now + pause, next(self._serials))
        job.deaths += ending == "die"
        self._bring_back(job)

    def _bring_back(self, job):
        if job.deaths >= DELIVERIES:
            self._doubt(job)
        self.books.file(job)
        if job.send.expires and self.now > job.sent_at + job.send.expires:
            self._close(job, "CANCELLED")
        elif job.doubtful:
            self.books.take(job, "stranded")

    def _doubt(self, job):
        job.doubtful = True
        self._open.pop(job, None)

    def _close(self, job, state):
        self.books.take(job, state)
        self._open.pop(job, None)
        job.ended_at = self.now
        stream = job.stream
        if stream and stream.rests is None:
            self._refill(stream, 1)
        elif stream and not any(each.stream is stream for each in self._open):
            self._at(self.now + stream.rests, self._refill, stream, stream.size)

    # Senders

    def send(self, sends, stream=None):
        first = len(self.books.jobs)
        jobs = [Job(number, send, self.senders_code, self.now, stream) for number, send in enumerate(sends, first)]
        self.books.jobs += jobs
        self._open.update(dict.fromkeys(jobs))
        self.fleet.send(jobs)
        for job in jobs:
            if job.send.countdown:
                self._at(self.now + job.send.countdown, self._come_due, job)
            else:
                self._come_due(job)
            if job.send.expires:
                self._at(self.now + job.send.expires + 1, self._expire, job)

    def _come_due(self, job):
        if job.state == "scheduled":
            job.place = (self.now, next(self._serials))
            self.books.file(job)

    def _expire(self, job):
        if job.state in ("scheduled", "waiting"):
            self._close(job, "CANCELLED")

    def stream(self, stream):
        self._refill(stream, stream.size)

    def _refill(self, stream, count):
        if self.streams_ended_at is None:
            self.send([stream.send] * count, stream)

    def _end_streams(self):
        if self.judge and any(job.send.task == self.scenario.unlucky for job in self._open):
            self._at(self.now + 1000, self._end_streams)
        else:
            self.streams_ended_at = self.now

    # Operators

    def pause(self, scope, name):
        self.books.paused.add((scope, name))
        self.fleet.steer("pause", **{scope: name})

    def resume(self, scope, name):
        self.books.paused.discard((scope, name))
        self.fleet.steer("resume", **{scope: name})

    def _withdraw(self, job):
        if job.state == "running":
            job.revoked = True
        elif job.state == "stranded":
            self._doubt(job)
        elif job.is_open:
            self._close(job, "CANCELLED")

    def cancel(self, number):
        """The unfinished job that is nearest after this one."""
        job = next((job for job in self._open if job.number >= number and job.state != "stranded"), None)
        if job:
            self.fleet.cancel(job)
            self._withdraw(job)

    def clear(self, scope, name):
        within = [job for job in self.books.jobs if getattr(job.send, scope) == name and job.state != "running"]
        count = self.fleet.steer("clear", **{scope: name})
        if self.judge:
            self.judge.check_count(self, f"clear({scope}={name})", count, within)
        for job in within:
            self._withdraw(job)

    def set_tier(self, tenant, tier):
        self.books.set_tiers[tenant] = tier
        self.books.terms_changed()
        self.fleet.steer("set_tier", tenant, tier)

    def override(self, tenant, name, value, ttl):
        self.books.overrides[tenant][name] = (value, self.now + ttl)
        self.books.terms_changed()
        self.fleet.override(tenant, name, value, ttl)
        self._at(self.now + ttl, self._end_overrides, tenant)

    def _end_overrides(self, tenant):
        overrides = self.books.overrides
        overrides[tenant] = {name: each for name, each in overrides[tenant].items() if each[1] > self.now}
        self.books.terms_changed()

    def set_limit(self, name, value, group):
        self.books.set_limits[name, group] = value
        self.books.terms_changed()
        self.fleet.steer("set_limit", name, getattr(value, "texts", value), group=group)

    def count(self):
        if self.judge:
            self.judge.check_reports(self)

    # Workers

    def join(self, queues, slots, code=None):
        self.machines.append(Machine(tuple(queues), slots, code or self.books.code))
        self.fleet.start(self.machines[-1])

    def _choose(self, index):
        current = [machine for machine in self.machines if machine.code is self.books.code]
        return current[index % len(current)]

    def _shut_down(self, machine):
        self.fleet.work(self)
        if machine in self.machines:
            self.machines.remove(machine)
            for run in list(machine.runs):
                self._finish(run, "return")
            self.fleet.shut_down(machine)

    def restart(self, index):
        machine = self._choose(index)
        self.join(machine.queues, machine.slots)
        self._shut_down(machine)

    def kill(self, index):
        self.fleet.kill(self._strand(index))

    def freeze(self, index):
        """For longer than its lease. When it thaws it reports its tasks as done, too late, and is shut down."""
        machine = self._strand(index)
        self.frozen_until = self.now + 2 * self.scenario.lease
        self.fleet.freeze(machine)
        self._at(self.frozen_until + 1, self.fleet.thaw, machine)

    def _strand(self, index):
        machine = self._choose(index)
        self.machines.remove(machine)
        for run in list(machine.runs):
            self._vacate(run)
            run.job.state, run.job.deaths = "stranded", run.job.deaths + 1
            self.books.stranded.update(run.slots)
            self.has_stranded = True
            self._at(self.now + 2 * self.scenario.lease, self._reap, run, run.job.runs)
        self.join(machine.queues, machine.slots)
        return machine

    def _reap(self, run, runs):
        job = run.job
        self.books.stranded.subtract(run.slots)
        if job.state == "stranded" and job.runs == runs:
            self._close(job, "CANCELLED") if job.revoked else self._bring_back(job)

    def deploy(self, code, overlap, senders_follow_after):
        """Each worker gets a successor, and goes on beside it for the overlap."""
        old = [machine for machine in self.machines if machine.code is self.books.code]
        self.books.deploy(code)
        for machine in old:
            self.join(machine.queues, machine.slots)
            self._at(self.now + overlap, self._shut_down, machine)
        self._at(self.now + senders_follow_after, setattr, self, "senders_code", code)

    def lose_reply(self):
        self.fleet.lose_reply()
