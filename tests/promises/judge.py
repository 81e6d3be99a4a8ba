"""The six promises, as checks of a play on the real fleet."""

import math
from collections import Counter
from itertools import pairwise

from tests.harness.keys import stray_keys

from . import judge_keys, judge_preemption
from .books import AHEAD, SETTLING
from .broken import Broken, require
from .play import Play
from .reference import CHARGES, Reference
from .windows import EARLIEST, LATEST

#: A task that could start may wait this long, and a further turn for each lane that shares a gate with it.
PROMPTLY, TURN = 50, 20
#: The part of a gate's time for which it may keep room.
KEPT = 0.1
#: With others keeping its gates busy, a task must start within this many of their longest runs and periods.
PATIENCE = 150
#: A bystander may wait this long, beyond three of the longest runs.
UNDISTURBED = 60
#: About 10 ms of Redis's time.
MOST_COMMANDS = 1500
#: While calls take time, each task costs the reference this much more: a claim, its reply and a settlement.
ROUND_TRIPS = 3


def _codes(scenario):
    return [scenario.code, *(details[0] for _, name, *details in scenario.actions if name == "deploy")]


def _longest_period(scenario):
    tables = [table for code in _codes(scenario) for table in (code.limits, code.tiers, code.queues)]
    rates = [each.rate for table in tables for each in table.values() if each.rate]
    return max((period for rate in rates for _, period in rate.windows), default=0)


class Judge:
    def __init__(self, scenario):
        self.scenario, sends = scenario, scenario.sends
        self.longest_run = max(send.takes for send in sends)
        #: Any gate opens within this, if nothing else takes it.
        self.beat = self.longest_run + _longest_period(scenario)
        self._is_left_alone = not scenario.claims_ahead and all(name == "send" for _, name, *_ in scenario.actions)
        self._lag = AHEAD * scenario.claims_ahead
        #: A frozen worker may take one wake-up with it. The others ask for work anyway each time that they renew.
        self._renewal = scenario.lease / 5
        self._dearest = max(send.cost for send in sends)
        #: By lane: for how long it could have started, just now, and in all while room may have been kept.
        self._idle, self._kept_waiting = {}, Counter()

    # Safe

    on_send, on_preemption = staticmethod(judge_keys.check_merge), staticmethod(judge_preemption.check_request)

    def on_claim(self, play, job):
        what = f"{job} was claimed ahead at {play.now}"
        require(job.state in ("waiting", "stranded", "claimed"), "Safe", f"{what}, but it is {job.state}.")
        require(not (job.revoked or play.books.is_paused(job.send)), "Safe", f"{what}, though paused or cancelled.")

    def on_start(self, play, job, machine, at, arguments_of):
        """``at`` is when Redis admitted it."""
        books, send = play.books, job.send
        if job.key:
            judge_keys.check_start(play, job, arguments_of, at)

        def safe(holds, text):
            require(holds, "Safe", lambda: f"{job} started at {at}, {text}.")

        expired = at > job.expires_at and not job.doubtful
        # While calls take time, the books may hear of a start just after the job's expiry.
        just_in_time = not expired and play.now > job.expires_at
        safe(job.state in ("waiting", "stranded", "blocked", "claimed") or just_in_time, f"but it is {job.state}")
        safe(not job.revoked, "after it was cancelled")
        safe(not expired and at >= job.due_at, "outside its time")
        safe(job.state != "stranded" or job.doubtful or at > job.back_at + self.scenario.lease / 2, "within a lease")
        # What an operator does comes too late for a task that has been claimed.
        is_past_operators = job.state == "claimed" and play.disturbed_at >= at
        safe(not books.is_paused(send) or is_past_operators, "while paused")
        safe(not self._lag or play.now <= at + self._lag, f"but got its slot only at {play.now}")
        safe(send.queue in machine.queues and len(machine.runs) < machine.slots, "on a worker with no slot for it")
        for gate in () if is_past_operators else books.gates(job):
            opens = books.opens_at(gate, send.cost, EARLIEST)
            safe(
                opens <= (play.now if self._lag else at) + 1e-6,
                f"but {gate.id} (cap {gate.cap}, rate {gate.rate}) is shut until {opens}",
            )
        for key in [*(gate.id for gate in books.gates(job)), (job.lane, True)] if job.code is books.code else ():
            for raised, ends in books.holds.get(key, ()):
                safe(not raised + SETTLING < at < ends, f"but a RetryAfter holds {key} until {ends}")
        for other in books.lanes.get(job.lane, ()) if job.state in ("waiting", "claimed") and not job.deaths else ():
            if other.place >= job.place:
                break
            safe(not self._is_surely_before(other, job, books, at), f"ahead of {other}")
        if self._is_left_alone and not (books.gates(job) or job.key):
            # With no gate in the way, priority comes first among a tenant's lanes, and then the order sent.
            for other, *_ in books.lanes.values():
                if other.lane[:2] == job.lane[:2] and not (other.send.countdown or other.key or books.gates(other)):
                    is_before = (other.send.priority, other.place) < (send.priority, job.place)
                    safe(not is_before or (send.countdown and other.send.priority == send.priority), f"before {other}")

    def _is_surely_before(self, other, job, books, at):
        if other.deaths or other.back_at + SETTLING + self._lag >= at or other.expires_at <= at:
            return False
        sent_straight = other.went_straight_in and job.went_straight_in
        if not (job.code is other.code is books.code):
            # A deploy may split or merge lanes, one job at a time.
            return sent_straight and job.code is other.code and job.send.user == other.send.user
        return sent_straight or other.place[0] + SETTLING < job.place[0]

    def check_count(self, play, what, count, jobs):
        """``count`` is how many of these jobs Redis has as unfinished."""
        unsure = [job for job in jobs if job.state == "stranded" or job.has_expired or (job.doubtful and job.is_open)]
        expiring = [job for job in jobs if job.is_open and job.expires_at <= play.now]
        sure = sum(job.is_open for job in set(jobs).difference(unsure, expiring))
        most = sure + len({*unsure, *expiring})
        require(sure <= count <= most, "Safe", f"At {play.now}, {what} counts {count} tasks, not {sure} to {most}.")

    def check_reports(self, play):
        tenancy, jobs = play.fleet.tenancy, play.books.jobs
        queues, tenants = {each.name: each for each in tenancy.queues()}, {each.id: each for each in tenancy.tenants()}
        for scope, infos in (("queue", queues), ("tenant", tenants)):
            for name in {getattr(job.send, scope) for job in jobs} - {None}:
                info, own = infos.get(name), [job for job in jobs if getattr(job.send, scope) == name]
                self.check_count(play, name, info.waiting + info.scheduled + info.running if info else 0, own)
                at_work = [job for job in own if job.state in ("running", "claimed", "stranded")]
                if not any(play.books.stranded.values()):
                    self.check_count(play, f"{name}'s running", info.running if info else 0, at_work)
                require(not info or 0 <= info.runnable <= info.waiting, "Safe", lambda info=info: f"{info}")
        for run in (run for machine in play.machines for run in machine.runs if run.job.revoked):
            require(play.fleet.was_told_to_abort(run), "Safe", f"{run.job} was cancelled, and its worker not told.")

    def _check_nothing_is_left(self, play):
        fleet, jobs = play.fleet, play.books.jobs
        for job in fleet.wind_down(self.scenario.lease):
            require(job.doubtful, "Safe", f"{job} started after its end.")
        if not any(job.doubtful for job in jobs):
            left = [each for each in fleet.tenancy.queues() if each.waiting + each.scheduled + each.running]
            require(not left, "Safe", f"All is done, but there is still {left}")
            for job in jobs[:: len(jobs) // 10 + 1]:
                state = fleet.state_of(job) or "DUPLICATE"
                require(state == job.state or job.revoked, "Safe", f"{job} ended as {job.state}, but reads {state}.")
            strays = stray_keys(fleet.server.client, fleet.store.prefix)
            require(not strays, "Safe", f"Keys are left: {strays}")

    # Busy

    def on_pause(self, play, until):
        """Nothing happens from now until then."""
        books, idle_before = play.books, self._idle
        if until == play.now:
            return
        self._idle = {}
        judge_preemption.check_newcomers(play, until)
        free = [each for each in play.machines if len(each.runs) < each.slots and each.code is books.code]
        queues = {queue for machine in free for queue in machine.queues}
        if not queues or self.scenario.bystander:
            return
        for key, (job, *_) in books.lanes.items():
            if job.send.queue not in queues or books.is_paused(job.send):
                continue
            # The head of a gate's line may be the dearest task, which no other passes.
            opens = max((books.opens_at(gate, self._dearest, LATEST) for gate in books.gates(job)), default=0)
            if opens < until and (since := max(opens, books.held_until(job), play.now)) < until:
                before = idle_before.get(key, 0) if since == play.now else 0
                self._idle[key] = before + until - since
                if self._idle[key] > PROMPTLY:
                    self._explain_idleness(play, job, before, until)

    def _explain_idleness(self, play, job, before, until):
        books, idle = play.books, self._idle[job.lane]
        if any(each.deaths >= 2 and each.is_open for each in books.jobs):
            # A worker is being emptied, so that this one can run alone.
            return
        own = {gate.id for gate in books.gates(job)}
        # A free worker of another queue is one more thing that a rival needs at the same moment.
        others = [
            {gate.id for gate in books.gates(rival)} | ({rival.send.queue} - {job.send.queue})
            for key, (rival, *_) in books.lanes.items()
            if key != job.lane
        ]
        rivals = [gates for gates in others if gates & own]
        grace = PROMPTLY + self._lag + TURN * len(rivals) + self._renewal * (until - idle < play.frozen_until)
        if idle <= grace:
            return
        what = f"{job} could have started for {idle:.0f} ms before {until}, beside a free slot"
        contested = {gate for gates in rivals if len(gates) > 1 for gate in gates & own}
        require(contested, "Busy", f"{what}. No task that needs two gates waits at any of {own}.")
        self._kept_waiting[job.lane] += idle - max(before, grace)
        kept, allowed = self._kept_waiting[job.lane], len(own) * (KEPT * until + 2 * max(self.beat, 500))
        require(kept <= allowed, "Busy", f"{what}, and its lane for {kept:.0f} ms in all, at {contested}.")

    def _amount(self, play, until):
        """What was got done by then."""
        scenario = self.scenario
        if scenario.measure != "tasks":
            return sum(self._usage(run, until) for run in play.runs)
        # Cancelled tasks count too, since which of them ran first is a matter of order.
        return sum(job.ended_at <= until for job in play.books.jobs if scenario.bystander in (None, job.send.tenant))

    def _usage(self, run, until, since=0):
        if self.scenario.measure == "time":
            return max(min(run.ended_at, until) - max(run.at, since), 0)
        return CHARGES[self.scenario.measure](run.job.send) * (since <= run.at <= until)

    def reference(self, charge="time"):
        return Play(self.scenario, Reference(charge, ROUND_TRIPS * bool(self.scenario.bystander))).to_the_end()

    def _check_throughput(self, play, reference):
        """Returns its part of what the reference does. The reference has several fair orders, and any will do."""
        parts = []
        for charge in CHARGES:
            reference = self.reference(charge) if parts else reference
            # One run or one window more is no part of a rate.
            grace = 0 if self.scenario.bystander else self.beat
            # Which tasks and slots a dying worker takes with it is luck, and they come back within two leases.
            grace += 2 * self.scenario.lease if play.has_stranded else self._renewal * play.freezes
            last = max(job.ended_at for job in reference.books.jobs if not job.is_open)
            until = self.scenario.horizon - grace if self.scenario.horizon else last
            done, possible = self._amount(play, until + grace), self._amount(reference, until)
            parts.append(done / possible if possible else 1)
            if parts[-1] >= 0.9:
                return parts[-1]
        raise Broken("Busy", f"By {until + grace} it did {done} ({self.scenario.measure}); the reference {possible}.")

    # Nobody starves

    def deadline(self, reference):
        if self.scenario.unlucky:
            unlucky = sum(send.task == self.scenario.unlucky for send in self.scenario.sends)
            return self.scenario.horizon + PATIENCE * self.beat * unlucky
        return 2 * reference.now + 10 * self.beat + 2 * self.scenario.lease

    def _check_nobody_starved(self, play):
        waiting = [job for job in play.books.jobs if job.is_open and not job.doubtful]
        if waiting:
            raise Broken("Nobody starves", f"{waiting[0]} is still {waiting[0].state} at {play.now}.")

    # Fair

    def _check_shares(self, play):
        """Nobody gets more for its weight than a tenant that always had work, beyond one poolful of their tasks."""
        scenario, used, lumps = self.scenario, Counter(), Counter()
        slots = sum(slots for _, slots in scenario.workers)
        for run in play.runs:
            tenant = run.job.send.tenant
            weight = play.books.terms(tenant).weight
            used[tenant] += self._usage(run, scenario.horizon, scenario.since) / weight
            lumps[tenant] = max(lumps[tenant], self._usage(run, math.inf) / weight)
        for owed in scenario.backlogged:
            for tenant, amount in used.items():
                allowed = 1.1 * used[owed] + (slots if scenario.measure == "time" else 2) * (
                    lumps[tenant] + lumps[owed]
                )
                # What is claimed ahead is paid for only as it ends.
                allowed += slots * self._lag / play.books.terms(tenant).weight
                text = f"For its weight, {tenant} got {amount:.0f} ({scenario.measure}), and {owed} {used[owed]:.0f}."
                require(amount <= allowed, "Fair", text)

    # Isolated, and bounded

    def _check_bystander(self, play):
        scenario = self.scenario
        runs = [run for run in play.runs if run.job.send.tenant == scenario.bystander]
        moments = [runs[0].job.sent_at, *(run.at for run in runs if run.at < scenario.horizon), scenario.horizon]
        gap, since = max((later - earlier, earlier) for earlier, later in pairwise(moments))
        text = f"{scenario.bystander} started nothing for {gap} ms from {since}."
        require(gap <= UNDISTURBED + 3 * self.longest_run, "Isolated", text)
        heaviest = play.fleet.wire.heaviest
        require(heaviest <= MOST_COMMANDS, "Bounded", f"One script ran {heaviest} commands.")

    def at_the_end(self, play, reference):
        self._check_nobody_starved(play)
        if self.scenario.backlogged:
            self._check_shares(play)
        if self.scenario.bystander:
            self._check_bystander(play)
        self._check_nothing_is_left(play)
        return self._check_throughput(play, reference)
