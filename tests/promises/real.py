"""The real fleet: apps made from a scenario's code, and real nodes on a real Redis, on a stopped clock."""

from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone

from celery import Celery, group

from celery_tenancy import ConcurrencyLimit, RateLimit, Tenancy, TenantTask
from celery_tenancy.app.extension import extension_of
from celery_tenancy.model.outcomes import Completed, Died, Failed, Postponed, Requeued, Returned
from celery_tenancy.store import clock
from celery_tenancy.testing.clock import WORKER_AND_SENDER
from celery_tenancy.testing.driver import Driver

from .scenario import EPOCH, Wait
from .wire import Wire

OUTCOMES = {"complete": Completed, "fail": Failed, "return": Returned, "reject": Requeued, "die": Died}
FIELDS = {"weight": "weight", "cap": "concurrency", "rate": "rate_limit"}


def _settings(terms, *names):
    values = {FIELDS[name]: getattr(terms, name) for name in names}
    return {name: getattr(value, "texts", value) for name, value in values.items() if value}


def _limit(name, limit):
    if limit.cap:
        return ConcurrencyLimit(limit.cap, limit.by, name=name)
    rate, cost = limit.rate, "cost" if limit.priced else 1
    burst = rate.burst if rate.algorithm == "smooth" else None
    return RateLimit(rate.texts, limit.by, name=name, cost=cost, algorithm=rate.algorithm, burst=burst)


def make_app(code, url, lease=30_000):
    def body(user, cost):
        raise AssertionError("The model ends each run itself.")

    app = Celery("model", broker=url, set_as_current=False, fixups=())
    app.conf.update(
        tenancy_lease=lease / 1000,
        tenancy_scheduling=code.scheduling,
        tenancy_status_ttl=10**6,
        tenancy_tiers={name: _settings(tier, *FIELDS) for name, tier in code.tiers.items()},
        tenancy_tier_resolver=(lambda tenant: tenant.partition("-")[0]) if code.tiers else None,
        tenancy_queues={name: _settings(queue, "cap", "rate") for name, queue in code.queues.items()},
    )
    for name, task in code.tasks.items():
        limits = [_limit(each, code.limits[each]) for each in task.limits]
        rate = task.per_second and f"{task.per_second}/s"
        app.task(name=name, base=TenantTask, limits=limits, rate_limit=rate, shared=False, lazy=False)(body)
    return app


def _date(milliseconds):
    return datetime.fromtimestamp((EPOCH + milliseconds) / 1000, timezone.utc)


class RealFleet:
    overhead = 0

    def __init__(self, scenario, server):
        self._scenario, self.server = scenario, server
        self._apps, self._workers, self._attempts, self._jobs = {}, {}, {}, {}
        self.tenancy = Tenancy(self._app(scenario.code))
        self.store = extension_of(self.tenancy.app).store
        clock.stop(self.store, EPOCH / 1000)
        self.driver, self.wire = Driver(self.store), Wire(server)
        self._busy_until = 0

    @contextmanager
    def running(self):
        with ExitStack() as stack:
            stack.callback(self.driver.close)
            # The store turns a sender's eta into a distance from the wall clock, which must not move meanwhile.
            self.driver.clock.time = lambda: self.driver.clock.now / 1000
            stack.enter_context(self.driver.clock.in_force(WORKER_AND_SENDER))
            stack.enter_context(self.wire.tapped())
            if self._scenario.bystander:
                self.wire.weigh()
            yield self

    def _app(self, code):
        if id(code) not in self._apps:
            self._apps[id(code)] = make_app(code, self.server.url, self._scenario.lease)
        return self._apps[id(code)]

    # Time

    def due_at(self, play):
        return max(self.driver.due_at - EPOCH, self._busy_until)

    def move_to(self, moment):
        self.driver.clock.move_to(EPOCH + moment)

    def work(self, play, at_once=False):
        self.wire.lossy = True
        if self._scenario.bystander and not at_once:
            self._make_one_call(play.now)
        else:
            self.driver.work()
        self.wire.lossy = False
        started = [(each, machine) for machine, worker in self._workers.items() for each in worker.pool.submissions]
        for submission, machine in sorted(started, key=lambda each: each[0].serial):
            self._workers[machine].pool.submissions.popleft().accept()
            attempt = submission.attempt
            run = play.begin(self._jobs[attempt.request.id], machine, round(attempt.grant.admitted_at) - EPOCH)
            self._attempts[run] = attempt

    def _make_one_call(self, now):
        self.driver.deliver_notices()
        if now >= self._busy_until:
            for worker in self.driver.workers:
                calls = self.wire.calls
                while self.wire.calls == calls and worker.step():
                    pass
                if self.wire.calls > calls:
                    self._busy_until = now + 1
            self.driver.deliver_notices()

    # Tasks

    def send(self, jobs):
        app, calls = self._app(jobs[0].code), []
        for job in jobs:
            send, task_id = job.send, f"job{job.number}"
            self._jobs[task_id] = job
            options = {
                "tenant": send.tenant,
                "priority": send.priority,
                "eta": _date(job.sent_at + send.countdown) if send.countdown else None,
                "expires": send.expires and _date(job.sent_at + send.expires),
            }
            options = {name: value for name, value in options.items() if value is not None}
            calls.append(
                (app.tasks[send.task], (send.user, send.cost), dict(options, task_id=task_id, queue=send.queue))
            )
        self.wire.lossy = True
        if len(calls) > 5:
            group([task.signature(args, **options) for task, args, options in calls], app=app).apply_async()
        else:
            for task, args, options in calls:
                task.apply_async(args, **options)
        self.wire.lossy = False

    def end(self, run, ending):
        outcome = Postponed(ending.milliseconds, ending.limit) if isinstance(ending, Wait) else OUTCOMES[ending]()
        self._attempts.pop(run).stop(outcome, max(run.ended_at - run.at, 0.1) / 1000)

    def was_told_to_abort(self, run):
        return self._attempts[run].abort_reason == "revoked"

    def state_of(self, job):
        status = self.tenancy.status(f"job{job.number}")
        return status and str(status.state)

    # Operators

    def steer(self, method, *args, **kwargs):
        return getattr(self.tenancy, method)(*args, **kwargs)

    def cancel(self, job):
        self.tenancy.cancel(f"job{job.number}")

    def override(self, tenant, name, value, ttl):
        self.tenancy.override(tenant, ttl=ttl / 1000, **{FIELDS[name]: getattr(value, "texts", value)})

    # Workers

    def start(self, machine):
        self._workers[machine] = self.driver.start(self._app(machine.code), machine.queues, machine.slots)

    def shut_down(self, machine):
        self.driver.shut_down(self._workers.pop(machine))

    def kill(self, machine):
        self.driver.kill(self._workers.pop(machine))

    def freeze(self, machine):
        self._workers[machine].frozen = True

    def thaw(self, machine):
        worker = self._workers.pop(machine)
        worker.frozen, worker.pool.num_processes = False, 0
        for attempt in worker.node.ledger.running():
            attempt.stop(Completed())
        worker.work()
        self.driver.shut_down(worker)

    def lose_reply(self):
        self.wire.replies_to_lose += 1

    def wind_down(self, lease):
        """Gives the workers two leases to tidy up, and shuts them down."""
        driver = self.driver
        until = driver.clock.now + 2 * lease
        while driver.due_at <= until:
            driver.clock.move_to(driver.due_at)
            driver.work()
        late = [each.attempt.request.id for worker in driver.workers for each in worker.pool.submissions]
        for machine in list(self._workers):
            self.shut_down(machine)
        return [self._jobs[task_id] for task_id in late]
