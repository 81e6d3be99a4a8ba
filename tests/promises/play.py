"""Playing a scenario on a fleet: the real one, or the reference."""

import heapq
import itertools
import math
from bisect import insort
from dataclasses import dataclass, field
from functools import partial

from .books import DELIVERIES, Books, Job
from .scenario import Code, Retry, Wait

#: A task may put itself back this often. After that it pauses, a step longer each time, and goes to the back.
FREE_RETURNS, PAUSE_STEP = 3, 10


@dataclass(eq=False)
class Machine:
    """A worker, as the scenario sees it."""

    queues: tuple
    slots: int
    code: Code
    runs: list = field(default_factory=list)
    #: The jobs that it has claimed ahead.
    claims: list = field(default_factory=list)
    #: When it last had no free slot, or joined.
    full_at: int = 0


@dataclass(eq=False)
class Run:
    job: Job
    machine: Machine
    at: int
    code: Code
    slots: set
    ended_at: float = math.inf
    #: To step aside.
    was_asked: bool = False


class Play:
    """Its public methods are a scenario's actions. Each changes the fleet and the books alike."""

    def __init__(self, scenario, fleet, judge=None):
        self.scenario, self.fleet, self.judge = scenario, fleet, judge
        self.books, self.senders_code = Books(scenario.code), scenario.code
        self.now, self.runs, self.machines, self.log = 0, [], [], []
        #: Until then, a wake-up may go to a frozen worker.
        self.frozen_until = 0
        self.freezes = 0
        #: When an operator last acted, or a task was last asked to step aside.
        self.disturbed_at = 0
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
            self.disturbed_at = self.now
        getattr(self, name)(*details)

    # Runs

    def begin(self, job, machine, at, arguments_of):
        """The fleet calls this."""
        self.log.append((at, "start", job))
        # Its countdown may have ended in this very millisecond.
        self._come_due(job)
        job.lane = self.books.lane_of(job.send)
        if self.judge:
            self.judge.on_start(self, job, machine, at, arguments_of)
        if job.state == "claimed":
            self._unclaim(job)
        self.books.take(job, "running")
        # Limits hold for real starts.
        start = self.now if self.scenario.claims_ahead else at
        run = Run(job, machine, start, self.books.code, self.books.charge(job, start, at))
        job.runs += 1
        self.books.latest_starts[job.key] = job
        self.runs.append(run)
        machine.runs.append(run)
        self._at(self.now + job.send.takes - job.done + self.fleet.overhead, self._finish, run)
        return run

    def claim(self, job, machine):
        """The fleet calls this, and ``give_back``."""
        self.log.append((self.now, "claim", job))
        self._come_due(job)
        if job.state == "claimed":
            self._unclaim(job)
        if self.judge:
            self.judge.on_claim(self, job)
        job.lane = self.books.lane_of(job.send)
        self.books.take(job, "claimed")
        self.books.reserve(job, self.now)
        machine.claims.append(job)

    def give_back(self, job):
        self.log.append((self.now, "give back", job))
        self._unclaim(job)
        job.back_at = self.now
        self._close(job, "CANCELLED") if job.revoked else self._bring_back(job)

    def _unclaim(self, job):
        for machine in self.machines:
            if job in machine.claims:
                machine.claims.remove(job)

    def ask_to_step_aside(self, run):
        """The fleet calls this."""
        self.log.append((self.now, "preempt", run.job))
        if self.judge:
            self.judge.on_preemption(self, run)
        run.was_asked, self.disturbed_at = True, self.now
        self._at(self.now + run.job.send.stops_after, self._finish, run, "return")

    def _vacate(self, run):
        run.job.stepped_aside |= run.was_asked
        if len(run.machine.runs) == run.machine.slots:
            run.machine.full_at = self.now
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
        heard_signal = job.revoked or run.was_asked
        if isinstance(ending, Retry) and heard_signal:
            ending = "return"
        reports = job.send.true_cost is not None and not heard_signal and run.machine.code is books.code
        if reports:
            books.correct(job, run.at, self.now)
        job.done = min(job.done + self.now - run.at, job.send.takes) if run.was_asked and ending == "return" else 0
        self._vacate(run)
        self.log.append((self.now, ending, job))
        self.fleet.end(run, ending, reports)
        if isinstance(ending, Wait):
            gate = next((gate.id for gate in books.gates(job) if gate.id[0] == ending.limit), None)
            for key in [gate] if gate else [(job.send.tenant, job.send.task), (job.lane, books.code is job.code)]:
                books.holds[key].append((self.now, self.now + ending.milliseconds))
        if ending in ("complete", "fail") or job.revoked:
            self._close(job, {"complete": "COMPLETED", "fail": "FAILED"}.get(ending, "CANCELLED"))
            return
        if isinstance(ending, Retry):
            self._send_again(job, run.machine.code, ending.countdown)
            return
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
        self._expire(job)
        if job.doubtful and job.is_open:
            self.books.take(job, "stranded")

    def _send_again(self, job, code, countdown):
        job.code, job.due_at, job.deaths, job.returns, job.stepped_aside = code, self.now + countdown, 0, 0, False
        self._schedule(job)
        self._expire(job)

    def _doubt(self, job):
        """What its key has behind it is in doubt too."""
        for each in [job, *(each for each in self.books.orders.get(job.key, ()) if each.number > job.number)]:
            each.doubtful = True
            self._open.pop(each, None)
            if each.state in ("blocked", "waiting"):
                self.books.take(each, "stranded")

    def _close(self, job, state):
        self.books.take(job, state)
        self._open.pop(job, None)
        for each in (job, *job.duplicates):
            each.ended_at = self.now
        if job.key and state == "FAILED" and job.rule.on_failure == "hold":
            self._at(self.now + job.send.repair[1], self._act, "repair", [job])
        elif job.key:
            self._free_key(job)
        stream = job.stream
        if stream and stream.rests is None:
            self._refill(stream, 1)
        elif stream and not any(each.stream is stream for each in self._open):
            self._at(self.now + stream.rests, self._refill, stream, stream.size)

    def _free_key(self, job):
        order = self.books.orders[job.key]
        order.remove(job)
        if order and order[0].state == "blocked":
            order[0].back_at = self.now
            self.books.file(order[0])

    # Senders

    def send(self, sends, stream=None):
        first = len(self.books.jobs)
        jobs = [Job(number, send, self.senders_code, self.now, stream) for number, send in enumerate(sends, first)]
        if any(job.key for job in jobs):
            # What is a duplicate depends on all that has happened.
            self.fleet.work(self, at_once=True)
        self.books.jobs += jobs
        for job, survivor in zip(jobs, self.fleet.send(self, jobs), strict=True):
            if job.key:
                self.log.append((self.now, "send", job, *([f"into job {survivor.number}"] if survivor else [])))
                if self.judge:
                    self.judge.on_send(self, job, survivor)
            if survivor:
                self._merge(job, survivor)
            else:
                self._accept(job)

    def _accept(self, job):
        self._open[job] = None
        if job.key:
            order = self.books.orders[job.key]
            insort(order, job, key=lambda each: each.number)
            if any(each.doubtful for each in order):
                self._doubt(job)
        self._schedule(job)

    def _schedule(self, job):
        self.books.take(job, "scheduled")
        if job.due_at > self.now:
            self._at(job.due_at, self._come_due, job)
        self._come_due(job)
        self._watch_expiry(job)

    def _watch_expiry(self, job):
        if self.now <= job.lasts_until < math.inf:
            self._at(job.lasts_until + 1, self._expire, job)

    def _merge(self, job, survivor):
        job.state, rule = "DUPLICATE", job.rule
        survivor.duplicates.append(job)
        survivor.lasts_until = max(survivor.expires_at, job.lasts_until)
        if survivor.has_expired:
            # Redis had not come to it yet.
            survivor.has_expired, survivor.ended_at = False, math.inf
            self._accept(survivor)
        self._watch_expiry(survivor)
        if survivor.runs:
            return
        due_at = min(job.due_at, survivor.sent_at + rule.max_wait if rule.quiet else survivor.due_at)
        place, was_due = survivor.place, survivor.state != "scheduled"
        self.books.take(survivor, "scheduled")
        if rule.keep == "last":
            survivor.send, survivor.code, survivor.arguments_of = job.send, job.code, job.number
        if was_due and due_at == survivor.due_at:
            self._join_lane(survivor, place)
        else:
            survivor.due_at = due_at
            self._schedule(survivor)

    def _come_due(self, job):
        if job.state == "scheduled" and job.due_at <= self.now:
            self._join_lane(job, (job.due_at, next(self._serials)))

    def _join_lane(self, job, place):
        job.place = place
        if job.doubtful:
            job.state = "stranded"
        elif job.key and self.books.orders[job.key][0] is not job:
            job.state = "blocked"
        else:
            self.books.file(job)

    def _expire(self, job):
        if job.state in ("scheduled", "blocked", "waiting") and self.now > job.expires_at:
            job.has_expired = True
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
        job.has_expired = False
        if job.state in ("running", "claimed"):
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

    def cancel_claimed(self):
        for job in [machine.claims[-1] for machine in self.machines if machine.claims]:
            self.cancel(job.number)

    def clear(self, scope, name):
        held = ("running", "claimed")
        within = [job for job in self.books.jobs if getattr(job.send, scope) == name and job.state not in held]
        count = self.fleet.steer("clear", **{scope: name})
        if self.judge:
            self.judge.check_count(self, f"clear({scope}={name})", count, within)
        for job in within:
            self._withdraw(job)

    def repair(self, job):
        """Its failure holds its key."""
        how, _ = job.send.repair
        self.fleet.repair(job, how)
        if how == "discard":
            self._free_key(job)
            return
        job.revoked, job.lasts_until, job.ended_at = False, math.inf, math.inf
        if not job.doubtful:
            self._open[job] = None
        self._send_again(job, job.code, 0)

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
        self.machines.append(Machine(tuple(queues), slots, code or self.books.code, full_at=self.now))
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
            for job in machine.claims:
                self.give_back(job)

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
        self.freezes += 1
        self.fleet.freeze(machine)
        self._at(self.frozen_until + 1, self.fleet.thaw, machine)

    def _strand(self, index):
        machine = self._choose(index)
        self.machines.remove(machine)
        for job in machine.claims:
            slots = self.books.occupy(job)
            machine.runs.append(Run(job, machine, self.now, self.books.code, slots))
        for run in list(machine.runs):
            self._vacate(run)
            run.job.state, run.job.deaths = "stranded", run.job.deaths + 1
            self.books.stranded.update(run.slots)
            self.has_stranded = True
            if run.code.tasks[run.job.send.task].preemptible and run.job.expires_at < math.inf:
                # It may yet be asked to step aside, which nobody hears, and then it does not expire.
                self._doubt(run.job)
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
