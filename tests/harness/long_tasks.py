"""Real workers' logic on a stopped clock, with tasks that only take time. A task's arguments are those of ``job``."""

import math
from collections import Counter
from types import SimpleNamespace

from celery_tenancy.app.extension import extension_of
from celery_tenancy.model.outcomes import Completed, Returned
from celery_tenancy.testing.driver import Driver

from .simulation import LONG_LEASE, stop_clock


def job(account, seconds=600, stops_after=0.1):
    """Takes ``seconds`` in all. Once its signal has fired, it reaches a checkpoint in ``stops_after``."""


class LongTasks:
    def __init__(self, app):
        stop_clock(app)
        self._app, self._driver = app, Driver(extension_of(app).store)
        self._origin, self._done = self._driver.clock.now, Counter()
        #: Each has its ``tenant``, ``id``, ``started`` and ``was_preempted``. Times are in seconds from the beginning.
        self.runs, self.running = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._driver.clock.in_force():
            for worker in list(self._driver.workers):
                self._driver.shut_down(worker)
        self._driver.close()

    @property
    def now(self):
        return (self._driver.clock.now - self._origin) / 1000

    @property
    def slots(self):
        return Counter(run.tenant for run in self.running)

    @property
    def preemptions(self):
        return sum(run.was_preempted for run in self.runs)

    def worker(self, slots, queues=("celery",)):
        with self._driver.clock.in_force():
            worker = self._driver.start(self._app, queues, slots, LONG_LEASE)
            self._driver.work()
        return worker

    def run(self, seconds):
        driver, until = self._driver, self._driver.clock.now + round(seconds * 1000)
        with driver.clock.in_force():
            while True:
                driver.work()
                self._follow_workers()
                then = min([driver.due_at, *(run.ends for run in self.running)])
                driver.clock.move_to(min(then, until))
                if then > until:
                    return
                for run in [run for run in self.running if run.ends <= then]:
                    self._end(run)

    def _follow_workers(self):
        now = self._driver.clock.now
        for worker in self._driver.workers:
            while worker.pool.submissions:
                attempt = worker.pool.submissions.popleft().attempt
                request = attempt.request
                run = SimpleNamespace(attempt=attempt, id=request.id, tenant=attempt.grant.tenant, started=self.now)
                left = request.kwargs.get("seconds", 600) - self._done[run.id]
                run.ends, run.was_preempted = now + math.ceil(left * 1000), False
                self.runs.append(run)
                self.running.append(run)
        for run in self.running:
            stops = now + round(run.attempt.request.kwargs.get("stops_after", 0.1) * 1000)
            if run.attempt.abort_reason and stops < run.ends:
                run.ends, run.was_preempted = stops, True

    def _end(self, run):
        self.running.remove(run)
        self._done[run.id] += self.now - run.started
        run.attempt.stop(Returned() if run.was_preempted else Completed(), self.now - run.started)
