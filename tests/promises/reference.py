"""The scheduler in plain Python: whenever a slot is free, look at every lane, and start the fairest that can.

It never preempts, so the work that preemption costs counts against the real fleet.
"""

import math
from collections import Counter

from .scenario import ROUND_ROBIN, STRICT
from .windows import LATEST

#: What a tenant may be charged for a task. Each is fair for some scarce thing, and they give different orders.
CHARGES = {"time": lambda send: send.takes + 1, "cost": lambda send: send.cost, "tasks": lambda send: 1}


class Reference:
    """It reads all from the books, so it has nothing to do when they change."""

    def __init__(self, charge, overhead=0):
        self.overhead, self._charge = overhead, CHARGES[charge]
        self._clocks, self._floor, self._due_at = Counter(), 0, math.inf

    def _ignore(self, *_, **__):
        pass

    move_to = end = steer = cancel = repair = override = _ignore
    start = shut_down = kill = freeze = thaw = lose_reply = _ignore

    def send(self, play, jobs):
        """Yields each job's survivor, once the books have the job before."""
        return map(play.books.survivor, jobs)

    def due_at(self, play):
        return self._due_at

    def work(self, play, at_once=True):
        while self._start_one(play):
            pass

    def _start_one(self, play):
        books, self._due_at = play.books, math.inf
        free = [each for each in play.machines if len(each.runs) < each.slots and each.code is books.code]
        machines = {queue: machine for machine in free for queue in machine.queues}
        heads = [lane[0] for lane in books.lanes.values() if lane[0].send.queue in machines]
        weights = {tenant: books.terms(tenant).weight for tenant in {job.send.tenant for job in heads}}
        strict = books.code.scheduling == STRICT

        def turn(job):
            tenant = job.send.tenant
            clock = max(self._clocks[tenant], self._floor)
            return -weights[tenant] * strict, clock, job.send.priority, job.place

        # A task that waits for one gate alone is not passed there by cheaper ones.
        taken = set()
        for job in sorted(heads, key=turn):
            gates = books.gates(job)
            if books.is_paused(job.send) or any(gate.id in taken for gate in gates):
                continue
            openings = [(books.opens_at(gate, job.send.cost, LATEST), gate.id) for gate in gates]
            shut = [each for each in [*openings, (books.held_until(job), None)] if each[0] > play.now]
            if not shut:
                tenant, equal = job.send.tenant, strict or books.code.scheduling == ROUND_ROBIN
                self._floor = max(self._clocks[tenant], self._floor) if job is min(heads, key=turn) else self._floor
                step = 1 if equal else self._charge(job.send) / weights[tenant]
                self._clocks[tenant] = max(self._clocks[tenant], self._floor) + step
                play.begin(job, machines[job.send.queue], play.now, job.arguments_of)
                return True
            if len(shut) == 1:
                taken.add(shut[0][1])
            opens = max(at for at, _ in shut)
            self._due_at = min(self._due_at, opens if opens == math.inf else math.ceil(opens))
        return False
