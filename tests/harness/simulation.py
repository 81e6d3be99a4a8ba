"""A real worker's node that takes only as many tasks as the test asks for, and runs none of them."""

import heapq
import weakref
from functools import wraps
from types import SimpleNamespace

from celery_tenancy.app.extension import extension_of
from celery_tenancy.model.outcomes import Completed
from celery_tenancy.store import clock
from celery_tenancy.testing.driver import Driver

LONG_LEASE = 10**7
#: In milliseconds. A worker that sleeps for longer has only its lease to renew.
LONGEST_SLEEP = 10**9


def skip_ahead(store, seconds):
    clock.advance(store, seconds)


def stop_clock(app):
    """On a whole day, so that fixed windows fall the same way each time."""
    clock.stop(extension_of(app).store, 25_000 * 86_400)


def on_the_stores_clock(method):
    @wraps(method)
    def call(self, *args, **kwargs):
        self.driver.clock.read()
        with self.driver.clock.in_force():
            return method(self, *args, **kwargs)

    return call


class ScriptWorker:
    def __init__(self, app, queues=("celery",), lease=LONG_LEASE):
        self.store = extension_of(app).store
        self.driver = Driver(self.store)
        weakref.finalize(self, self.driver.close)
        with self.driver.clock.in_force():
            self.worker = self.driver.start(app, queues, 0, lease)
            self.driver.work()
        self.node, self.id = self.worker.node, self.worker.id

    @property
    def now(self):
        self.driver.clock.read()
        return self.driver.clock.now / 1000

    @on_the_stores_clock
    def renew(self, lease=None):
        """A lease of 0 shuts the worker down."""
        if lease == 0:
            self.driver.shut_down(self.worker)
        else:
            self.node.lease.routine.poke()
            self._work(0)

    def _work(self, free):
        pool = self.worker.pool
        pool.num_processes = len(self.node.ledger.running()) + free
        self.driver.work()
        return [_describe(pool.submissions.popleft().attempt) for _ in range(len(pool.submissions))]

    @on_the_stores_clock
    def claim(self, slots=1, settlements=()):
        """Ends these attempts, and asks for ``slots`` more."""
        for settle in settlements:
            settle()
        self.node.claims.wake()
        return self._work(slots)

    def settlement(self, claim, outcome=None, seconds=0.01):
        return lambda: claim.attempt.stop(outcome or Completed(), seconds)

    def settle(self, claim, *how, **more):
        self.claim(0, [self.settlement(claim, *how, **more)])

    @on_the_stores_clock
    def run(self, count, slots=1, seconds=lambda claim: 0.01, on_start=lambda claim: None, within=None):
        """Starts ``count`` tasks, and ends them. Time moves only to a task's end, or as far as the worker sleeps."""
        clock, started, running = self.driver.clock, [], []
        deadline = clock.now + (round(within * 1000) if within else LONGEST_SLEEP)
        self.node.claims.wake()
        while len(started) < count or running:
            claims = self._work(min(slots - len(running), count - len(started)))
            for claim in claims:
                started.append(claim)
                on_start(claim)
                heapq.heappush(running, (clock.now + round(seconds(claim) * 1000), len(started), claim))
            if claims:
                continue
            then = min(self.driver.due_at, running[0][0]) if running else self.driver.due_at
            if then > deadline:
                clock.move_to(deadline if within else 0)
                break
            clock.move_to(then)
            while running and running[0][0] <= then:
                claim = heapq.heappop(running)[2]
                claim.attempt.stop(Completed(), seconds(claim))
        self._work(0)
        return started


def _describe(attempt):
    request, grant = attempt.request, attempt.grant
    fields = {**grant._asdict(), "id": request.id, "task": request.name, "kwargs": request.kwargs}
    label = request.args[0] if request.args else request.kwargs.get("label")
    return SimpleNamespace(**fields, attempt=attempt, at=grant.admitted_at / 1000, label=label)
