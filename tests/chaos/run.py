"""One seed: the load, the faults and the check."""

import contextlib
import random
import signal
import threading
import time

import psutil
import redis
from celery import chain, chord
from kombu.exceptions import OperationalError

from celery_tenancy import Tenancy
from celery_tenancy.store.scripts import script
from tests.harness.fleet import Fleet
from tests.harness.history import record
from tests.harness.keys import stray_keys
from tests.harness.processes import until
from tests.harness.proxy import LossyProxy
from tests.harness.servers import RedisServer, replicated

from . import checker

LEASE, POOLS, SIZE = 3, ("prefork", "threads", "gevent"), 4
TENANTS = [f"free-{number}" for number in range(150)] + ["free-flood"] * 8 + ["pro-1", "pro-2", "pro-3"] * 15


class Run:
    """Even seeds have one Redis, behind a proxy that loses replies. Odd seeds have a replica and Sentinel."""

    def __init__(self, folder, seed, stack):
        self.random, self.seed = random.Random(seed), seed
        if seed % 2:
            *self.servers, self.sentinel = replicated(folder)
            url, options = f"sentinel://127.0.0.1:{self.sentinel.port}/0", {"master_name": self.sentinel.SERVICE}
            config = {"broker_transport_options": options, "result_backend_transport_options": options}
            own, self.faults = self.sentinel, [self.fail_over]
        else:
            self.servers = [RedisServer(folder, "--appendonly", "yes")]
            own = self.proxy = LossyProxy(self.servers[0])
            url, config = self.servers[0].url, {"tenancy_redis_url": own.url}
            self.faults = [self.restart_redis, self.lose_replies]
        for thing in (*self.servers, own):
            stack.callback(thing.kill)
        self.faults += [
            self.kill_child,
            self.kill_worker,
            self.freeze,
            self.drop_connections,
            self.flush_scripts,
            self.fill,
        ]
        self.redis = self.servers[0]
        self.fleet = stack.enter_context(
            Fleet(folder, "tests.chaos.project", broker_url=url, result_backend=url, tenancy_lease=LEASE, **config)
        )
        self.fleet.app.set_default()
        self.workers = [self.start_worker(pool) for pool in POOLS]

    def start_worker(self, pool):
        return self.fleet.worker(pool=pool, size=SIZE, level="WARNING")

    def note(self, kind, **fields):
        record(self.fleet.history.path, kind, **fields)

    # The load

    def canvas(self, dice, family):
        """A signature, and each (part, retries) that must run."""
        fleet, kind, seconds = self.fleet, dice.random(), dice.choice([0, 0, 0.002, 0.02])
        if kind < 0.06:
            return chain(fleet.step.si(family, part, seconds) for part in range(3)), [(0, 0), (1, 0), (2, 0)]
        if kind < 0.08:
            members = [fleet.member.si(family, part, seconds) for part in range(4)]
            return chord(members, fleet.step.si(family, 4)), [(part, 0) for part in range(5)]
        if kind < 0.16:
            return fleet.step.si(family, 0, seconds, retries=2), [(0, 0), (0, 1), (0, 2)]
        if kind < 0.24:
            return fleet.vendor.si(family, 0, seconds, cost=dice.randint(1, 3)), [(0, 0)]
        options = {"countdown": dice.choice([None] * 9 + [0.5]), "priority": dice.choice([None, None, 0, 9])}
        return fleet.step.si(family, 0, seconds).set(**options), [(0, 0)]

    def send(self, tasks, seconds):
        dice, sent, family, began = random.Random(self.seed), 0, 0, time.time()
        # Nobody waits for a result, and subscribing to them would stall the sender in an outage.
        self.fleet.app.backend.result_consumer.consume_from = lambda task_id: None
        self.fleet.app.backend.result_consumer.cancel_for = lambda task_id: None
        self.fleet.app.backend.add_pending_result = lambda *args, **options: None
        while sent < tasks:
            family += 1
            signature, attempts = self.canvas(dice, family)
            try:
                signature.apply_async(tenant=dice.choice(TENANTS))
            except (OperationalError, redis.RedisError):
                time.sleep(0.05)
            else:
                self.note("accepted", family=family, attempts=attempts)
                sent += len({part for part, _ in attempts})
            time.sleep(max(began + seconds * sent / tasks - time.time(), 0))

    # The faults. Each returns the processes that it killed or froze.

    def family_of(self, worker):
        return [worker.pid, *(child.pid for child in worker.children())]

    def kill_child(self):
        child = self.random.choice(self.workers[0].children())
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
        return [child.pid]

    def kill_worker(self):
        index = self.random.randrange(len(POOLS))
        victims = self.family_of(self.workers[index])
        self.workers[index].kill()
        self.workers[index] = self.start_worker(POOLS[index])
        return victims

    def freeze(self):
        worker = self.random.choice(self.workers)
        worker.signal(signal.SIGSTOP, family=True)
        time.sleep(LEASE * 1.5)
        worker.signal(signal.SIGCONT, family=True)
        return self.family_of(worker)

    def restart_redis(self):
        self.redis.crash()
        time.sleep(LEASE * 1.2)
        self.redis.start()

    def fail_over(self):
        self.redis = self.sentinel.fail_over(self.servers)

    def drop_connections(self):
        for kind in ("normal", "pubsub"):
            self.redis.client.client_kill_filter(_type=kind)

    def lose_replies(self):
        digests, dice = [script(name).digest for name in ("send", "send_accepted", "claim")], random.Random(self.seed)
        self.proxy.loses = lambda request: any(digest in request for digest in digests) and dice.random() < 0.1
        time.sleep(2)
        self.proxy.loses = lambda request: False

    def flush_scripts(self):
        self.redis.client.script_flush()

    def fill(self):
        self.redis.client.config_set("maxmemory", 1)
        time.sleep(1)
        self.redis.client.config_set("maxmemory", 0)

    def strike(self):
        for fault in self.random.sample(self.faults, len(self.faults)):
            time.sleep(self.random.uniform(0.5, 1.5))
            began = time.time()
            self.note("fault", name=fault.__name__, victims=fault() or [], began=began)

    def plant(self):
        """Does behind the checker's back each thing that it is there to catch."""
        tenancy, step = Tenancy(self.fleet.app), self.fleet.step
        tenancy.override("free-planted", concurrency=5, rate_limit=None)
        for part in range(100):
            step.apply_async([-1, part, 0.02], tenant="free-planted")
        for _ in range(2):
            step.apply_async([-2, 0], tenant="pro-1")
        step.apply_async([-3, 0], tenant="pro-1", countdown=60).revoke()
        self.note("accepted", family=-3, attempts=[(0, 0)])
        self.redis.client.set("{tenancy}:1:gate:planted", "")

    def verdict(self):
        tenancy = Tenancy(self.fleet.app)
        with contextlib.suppress(TimeoutError):
            until(lambda: not any(q.waiting + q.scheduled + q.running for q in tenancy.queues()), timeout=90, pause=0.2)
        found = checker.check(self.fleet.history, stray_keys(self.redis.client), SIZE * len(POOLS))
        dead = [worker.log()[-2000:] for worker in self.workers if not worker.alive]
        return {**found, "workers that exited": dead} if dead else found


def run(folder, seed, tasks, planted=False):
    """Returns what the checker found, and the history."""
    with contextlib.ExitStack() as stack:
        chaos = Run(folder, seed, stack)
        if planted:
            chaos.plant()
        sender = threading.Thread(target=chaos.send, args=(tasks, 0 if planted else 18))
        sender.start()
        if not planted:
            chaos.strike()
        sender.join()
        return chaos.verdict(), chaos.fleet.history
