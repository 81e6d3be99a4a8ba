"""The real fleet: apps made from a scenario's code, and real nodes on a real Redis, on a stopped clock."""

from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from unittest import mock

from celery import Celery, _state, group
from celery.exceptions import Ignore

from celery_tenancy import ConcurrencyLimit, Debounce, Ordered, RateLimit, Tenancy, TenantTask, Unique
from celery_tenancy.app.extension import extension_of
from celery_tenancy.model.outcomes import Completed, Continued, Died, Failed, Postponed, Requeued, Returned
from celery_tenancy.store import clock
from celery_tenancy.store.messages import Envelope
from celery_tenancy.testing.clock import WORKER_AND_SENDER
from celery_tenancy.testing.driver import Driver

from .scenario import EPOCH, Retry, Wait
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


def _key(key):
    if key.kind == "unique":
        return Unique(key.by, key.until, key.keep)
    if key.kind == "debounce":
        return Debounce(key.quiet / 1000, key.by, key.max_wait / 1000)
    return Ordered(key.by, key.name, key.on_failure)


def make_app(code, url, lease=30_000, preempt_after=1000):
    def body(self, user, cost, number=None):
        """The model ends each run itself, and runs this only for what a task alone can do."""
        self.app.deed(self)
        raise Ignore

    app = Celery("model", broker=url, set_as_current=False, fixups=())
    app.conf.update(
        tenancy_lease=lease / 1000,
        tenancy_preempt_after=preempt_after / 1000,
        tenancy_scheduling=code.scheduling,
        tenancy_status_ttl=10**6,
        tenancy_tiers={name: _settings(tier, *FIELDS) for name, tier in code.tiers.items()},
        tenancy_tier_resolver=(lambda tenant: tenant.partition("-")[0]) if code.tiers else None,
        tenancy_queues={name: _settings(queue, "cap", "rate") for name, queue in code.queues.items()},
    )
    for name, task in code.tasks.items():
        limits = [_limit(each, code.limits[each]) for each in task.limits]
        rate = task.per_second and f"{task.per_second}/s"
        options = {"limits": limits, "rate_limit": rate, "preemptible": task.preemptible, "max_retries": None}
        options |= {task.key.kind: _key(task.key)} if task.key else {}
        app.task(name=name, base=TenantTask, bind=True, shared=False, lazy=False, **options)(body)
    return app


def _date(milliseconds):
    return datetime.fromtimestamp((EPOCH + milliseconds) / 1000, timezone.utc)


class RealFleet:
    overhead = 0

    def __init__(self, scenario, server):
        self._scenario, self.server = scenario, server
        self._apps, self._workers, self._submissions, self._jobs, self._ids = {}, {}, {}, {}, {}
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
            self._apps[id(code)] = make_app(code, self.server.url, self._scenario.lease, self._scenario.preempt_after)
        return self._apps[id(code)]

    # Time

    def due_at(self, play):
        return max(self.driver.due_at - EPOCH, self._busy_until)

    def move_to(self, moment):
        self.driver.clock.move_to(EPOCH + moment)

    def work(self, play, at_once=False):
        self.wire.lossy = True
        if at_once and self._scenario.claims_ahead:
            self._report_outcomes()
        if self._scenario.bystander and not at_once:
            self._make_one_call(play.now)
        else:
            self.driver.work()
        self.wire.lossy = False
        if self._scenario.claims_ahead:
            self._follow_claims(play)
        started = [(each, machine) for machine, worker in self._workers.items() for each in worker.pool.submissions]
        for submission, machine in sorted(started, key=lambda each: each[0].serial):
            self._workers[machine].pool.submissions.popleft().accept()
            attempt = submission.attempt
            job, at = self._jobs[attempt.request.id], round(attempt.grant.admitted_at) - EPOCH
            self._submissions[play.begin(job, machine, at, attempt.request.args[2])] = submission
        for run in (run for machine in play.machines for run in machine.runs):
            if self._submissions[run].attempt.abort_reason == "preempted" and not run.was_asked:
                play.ask_to_step_aside(run)

    def _report_outcomes(self):
        self.driver.work()
        for worker in self._workers.values():
            if worker.node.ledger.unsettled and not worker.frozen:
                worker.node.claims.flush()
                worker.node.claims.wake()

    def _follow_claims(self, play):
        workers, held = {machine: self._workers[machine] for machine in play.machines}, {}
        for machine, worker in workers.items():
            for early in worker.node.dispatcher.ahead.claims:
                held[self._jobs[Envelope.unpack(early.start.args[0].message).headers["id"]]] = machine
        starting = {self._jobs[each.attempt.request.id] for w in workers.values() for each in w.pool.submissions}
        for job in [job for machine in workers for job in machine.claims if job not in held and job not in starting]:
            play.give_back(job)
        for job, machine in held.items():
            if job not in machine.claims:
                play.claim(job, machine)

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

    def send(self, play, jobs):
        """Returns each job's survivor, or None."""
        app, calls = self._app(jobs[0].code), []
        for job in jobs:
            send = job.send
            options = {
                "tenant": send.tenant,
                "link": app.signature("follower") if send.linked else None,
                "priority": send.priority,
                "eta": _date(job.sent_at + send.countdown) if send.countdown else None,
                "expires": send.expires and _date(job.sent_at + send.expires),
            }
            options = {name: value for name, value in options.items() if value is not None}
            calls.append((app.tasks[send.task], (send.user, send.cost, job.number), dict(options, queue=send.queue)))
        self.wire.lossy = True
        if len(calls) > 5:
            results = group([task.signature(args, **options) for task, args, options in calls], app=app)().results
        else:
            results = [task.apply_async(args, **options) for task, args, options in calls]
        self.wire.lossy = False
        for job, result in zip(jobs, results, strict=True):
            if not result.duplicate:
                self._name(job, result.id)
        return [self._jobs[result.id] if result.duplicate else None for result in results]

    def _name(self, job, task_id):
        self._jobs[task_id], self._ids[job] = job, task_id

    def end(self, run, ending, reports):
        submission, code, send = self._submissions.pop(run), run.machine.code, run.job.send

        def deed(task):
            for name in code.tasks[send.task].limits if reports else ():
                if code.limits[name].priced:
                    task.report_cost(name, send.true_cost)
            if isinstance(ending, Retry):
                task.retry(eta=_date(run.ended_at + ending.countdown), throw=False)

        if reports or isinstance(ending, Retry):
            self._app(code).deed = deed
            self.wire.lossy = True
            # Not `execute`, which would report the time that this takes.
            with mock.patch.object(_state._tls, "current_app", self._app(code)):
                done = submission._call().outcome
            self.wire.lossy = False
            assert isinstance(done, Continued if isinstance(ending, Retry) else Completed), done
        if isinstance(ending, Retry):
            outcome = done
        else:
            outcome = Postponed(ending.milliseconds, ending.limit) if isinstance(ending, Wait) else OUTCOMES[ending]()
        submission.attempt.stop(outcome, max(run.ended_at - run.at, 0.1) / 1000)

    def was_told_to_abort(self, run):
        return self._submissions[run].attempt.abort_reason == "revoked"

    def state_of(self, job):
        status = self.tenancy.status(self._ids[job]) if job in self._ids else None
        return status and str(status.state)

    # Operators

    def steer(self, method, *args, **kwargs):
        return getattr(self.tenancy, method)(*args, **kwargs)

    def cancel(self, job):
        self.tenancy.cancel(self._ids[job])
        self.driver.deliver_notices()

    def repair(self, job, how):
        if result := getattr(self.tenancy, how)(self._ids[job]):
            self._name(job, result.id)

    def override(self, tenant, name, value, ttl):
        self.tenancy.override(tenant, ttl=ttl / 1000, **{FIELDS[name]: getattr(value, "texts", value)})

    # Workers

    def start(self, machine):
        self._workers[machine] = self.driver.start(self._app(machine.code), machine.queues, machine.slots)
        self._workers[machine].node.dispatcher.ahead.is_enabled = self._scenario.claims_ahead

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
