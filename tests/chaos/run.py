"""One seed: the load, the faults and the check."""

import contextlib
import random
import threading
import time
from collections import Counter
from concurrent import futures
from functools import partial
from signal import SIGTERM

from celery_tenancy import Tenancy
from tests.harness.fleet import Fleet
from tests.harness.history import record
from tests.harness.keys import stray_keys
from tests.harness.processes import until

from . import admissions, checker
from .facts import Facts
from .faults import FAULTS
from .limits import LEASE, LIMITS, NAMED, POOL_SIZE
from .load import OUTAGES, UNLIMITED, Load, Sender
from .observer import Observer
from .project import watch_for_pauses
from .setups import SETUPS

POOLS = ("prefork", "threads", "gevent")
#: About what a fault and the pause before it take.
SECONDS_A_FAULT = 1.5
#: The run gives up on work that has made no progress for this long.
LONGEST_SILENCE = 20


def in_background(function, *args):
    """A thread that cannot keep the program alive, should a fault make it hang."""
    future = futures.Future()

    def work():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class Run:
    def __init__(self, folder, seed, setup, stack):
        self.dice, self.setup = random.Random(seed), SETUPS[setup](folder, stack)
        # Results that expire could be evicted, which would be none of the package's doing.
        config = {"tenancy_lease": LEASE, "worker_lost_wait": 0.5, "result_expires": None, **self.setup.config}
        self.fleet = stack.enter_context(Fleet(folder, "tests.chaos.project", **config))
        self.fleet.app.set_default()
        self.history, self.tenancy = self.fleet.history, Tenancy(self.fleet.app)
        self.note = partial(record, self.history.path)
        self.sender = Sender(self.fleet.app, self.note)
        self._idle_at = 0
        self.load = Load(self.sender, seed, self.fleet.app, self.note)
        self.observer, is_over = Observer(self.history.path, self.tenancy, self.note), threading.Event()
        stack.callback(is_over.set)
        watch_for_pauses(partial(self.note, worker=None), is_over.is_set)
        self.workers = {pool: self.start_worker(pool, wait=False) for pool in POOLS}
        for worker in self.workers.values():
            self.fleet.wait_ready(worker)

    # What the faults use

    def start_worker(self, pool, *options, wait=True):
        return self.fleet.worker(*options, pool=pool, size=POOL_SIZE, level="WARNING", wait=wait)

    def replace(self, worker, wait=True):
        pool = next(pool for pool, each in self.workers.items() if each is worker)
        self.workers[pool] = self.start_worker(pool, wait=wait)
        return self.workers[pool]

    def terminate(self, worker):
        self.note("terminated", worker=worker.hostname)
        worker.signal(SIGTERM)

    def wait_for_exit(self, worker):
        with contextlib.suppress(TimeoutError):
            until(lambda: not worker.alive, timeout=60)
        if worker.popen.returncode != 0:
            how = "did not stop" if worker.alive else f"exited with {worker.popen.returncode}"
            self.note("complaint", about="worker", text=f"{worker.hostname} {how} after SIGTERM")
            worker.kill()

    def busy_worker(self, pool=None, part=None):
        """A worker, and the start of a long task that it has just begun, so that a fault has something to strike."""
        worker, families = self.workers[pool or self.dice.choice(POOLS)], set()

        def just_started():
            starts = self.history("start", worker=worker.hostname)
            return next((each for each in starts if each.family in families and each.at > time.time() - 0.3), None)

        for number in range(300):
            families.add(self.sender.send(UNLIMITED[0], {"user": f"user {number}", **(part or {"pages": 8})})[0])
            with contextlib.suppress(TimeoutError):
                return worker, until(just_started, timeout=0.2, pause=0.03)
        raise TimeoutError(f"{worker.hostname} takes no tasks.")

    def result(self, task_id):
        return self.fleet.app.backend.get_task_meta(task_id, cache=False)

    # The stages

    def strike(self, faults):
        for name in self.dice.sample(faults, len(faults)):
            time.sleep(self.dice.uniform(0.2, 0.8))
            began = time.time()
            recovery = FAULTS[name][0](self)
            self.note("fault", name=name, began=began)
            if recovery is not None:
                self.note("disturbed", began=began, until=time.time() + recovery)

    def under_faults(self, faults, tasks):
        self.load.burst(NAMED["hourly"])
        faults_are_over = threading.Event()
        sending = in_background(self.load.run, tasks, max(SECONDS_A_FAULT * len(faults), 5), faults_are_over)
        observing = in_background(self.observer.run, faults_are_over)
        try:
            self.strike(faults)
        finally:
            faults_are_over.set()
        sending.result(timeout=120 + tasks / 20)
        observing.result(timeout=60)

    def _wait_while_moving(self, is_done):
        count, since = 0, time.monotonic()
        while not is_done() and time.monotonic() - since < LONGEST_SILENCE:
            time.sleep(0.1)
            if (ends := len(self.history("end"))) > count:
                count, since = ends, time.monotonic()
        return is_done()

    def drain(self):
        def is_idle():
            asked_at = time.time()
            with contextlib.suppress(*OUTAGES):
                if not any(each.waiting + each.scheduled + each.running for each in self.tenancy.queues()):
                    self._idle_at = asked_at
            return self._idle_at == asked_at

        return self._wait_while_moving(is_idle)

    def in_calm(self):
        """Once the faults have worn off, each limit gets more than it allows, until it is seen to bind."""
        self.load.revoke_invoices()
        if self.setup.longest_deferral:
            self._cancel_unsent()
        time.sleep(max([0, *(each.until - time.time() - 1 for each in self.history("disturbed"))]))
        wanted = [limit for limit in LIMITS if limit.name != "hourly"]
        for limit in wanted:
            self.load.burst(limit)
        # On a busy machine the workers may be the bottleneck, until a limit has them to itself.
        for limit in wanted * 3:
            if not self.drain():
                return
            if limit.name in admissions.never_bound(Facts(self.history()), [limit]):
                self.load.burst(limit)
        self.drain()

    def _cancel_unsent(self):
        """A send that raised may have left a record with no message, which is only dropped after five minutes."""
        for send in self.history("send", accepted=False):
            self.note("revoking", family=send.family)
            for step in send.steps:
                self.tenancy.cancel(step["id"])

    def note_usage(self):
        runs = Counter()
        for row in self.tenancy.usage():
            runs[row.tenant] += row.runs
        self.note("usage", runs=runs, idle_at=self._idle_at)

    def note_what_is_left(self):
        facts, backend = Facts(self.history()), self.fleet.app.backend
        # Any other result is stored before its task is reported as over.
        owed = [step.id for step in facts.steps if step.send.accepted and facts.may_be_cancelled(step.send)]
        with contextlib.suppress(TimeoutError):
            until(lambda: all(self.result(each)["status"] != "PENDING" for each in owed), timeout=10, pause=0.2)
        ids = [step.id for step in facts.steps]
        stored = backend.client.mget([backend.get_key_for_task(each) for each in ids])
        results = {key: backend.decode(packed) for key, packed in zip(ids, stored, strict=True) if packed}
        self.note("results", results={key: [each["status"], each["result"]] for key, each in results.items()})
        with contextlib.suppress(TimeoutError):
            until(lambda: not stray_keys(self.setup.store.client), timeout=10, pause=0.2)
        for key in stray_keys(self.setup.store.client):
            self.note("complaint", about="leaked", text=key)
        for worker in self.workers.values():
            if not worker.alive:
                self.note("complaint", about="worker", text=f"{worker.hostname} exited: {worker.log()[-1000:]}")


def run(folder, seed, setup, faults, tasks):
    """Returns what the checker found, and the facts that it went by."""
    with contextlib.ExitStack() as stack:
        chaos = Run(folder, seed, setup, stack)
        chaos.note("setup", longest_deferral=chaos.setup.longest_deferral)
        try:
            chaos.under_faults(faults, tasks)
            chaos.in_calm()
        except (TimeoutError, futures.TimeoutError) as error:
            chaos.note("complaint", about="run cut short", text=repr(error))
        chaos.note_usage()
        chaos.note_what_is_left()
        facts = Facts(chaos.history())
    return checker.check(facts), facts
