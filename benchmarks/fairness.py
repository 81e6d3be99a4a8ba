"""Who waits, and who gets the workers."""

import signal
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace

import psutil

from tests.harness.processes import until

from .fleets import OURS, PLAIN, WEIGHTS, fleet_of, send_all, start_worker
from .measuring import compare, report, scaled, worst_share_error


def quiet_tenants_wait(project, flood, probes):
    with fleet_of(project) as fleet:
        send_all(fleet.work, [("free-flood", 0.02)] * flood)
        worker = start_worker(fleet, pool="prefork", size=4)
        fleet.wait("ran", 20)
        waits = []
        for number in range(probes):
            sent = time.time()
            fleet.work.delay(f"free-quiet{number}")
            waits.append(fleet.wait("ran", tenant=f"free-quiet{number}", timeout=120)[0].at - sent)
        return SimpleNamespace(wait=max(waits) * 1000, memory=psutil.Process(worker.pid).memory_info().rss / 2**20)


def noisy_neighbour():
    """How long a quiet tenant waits behind a flood, beside plain Celery."""
    large, small, plain = (scaled(flood, 200) for flood in (100_000, 10_000, 2000))
    sides = {
        f"behind {large:,}": partial(quiet_tenants_wait, OURS, large, scaled(30)),
        f"behind {small:,}": partial(quiet_tenants_wait, OURS, small, scaled(30)),
        f"plain Celery behind {plain:,}": partial(quiet_tenants_wait, PLAIN, plain, 1),
    }
    compare("quiet tenants", {"wait": "longest wait, in ms", "memory": "the worker's memory, in MB"}, sides)


def weighted_shares(count=5200, seconds=0.005, **config):
    count = scaled(count, 360)
    with fleet_of(OURS, **config) as fleet:
        send_all(fleet.work, [(tenant, seconds) for tenant in WEIGHTS for _ in range(count)])
        start_worker(fleet, pool="prefork", size=4)
        until(lambda: len(fleet.history("ran")) >= count, timeout=120, pause=0.5)
        return worst_share_error(Counter(event.tenant for event in fleet.history("ran")[100:count]), WEIGHTS)


def shares():
    """How closely the workers' time follows the weights."""
    report("weights 1:5:20, worst error of a share", "%", weighted_shares())
    with fleet_of(OURS) as fleet:
        send_all(fleet.work, [("free-quick", 0.02)] * scaled(3000, 300) + [("free-slow", 0.4)] * scaled(300, 30))
        start_worker(fleet, pool="prefork", size=4)
        until(lambda: len(fleet.history("ran")) >= scaled(1500, 150), timeout=120, pause=0.5)
        used = Counter()
        for event in fleet.history("ran"):
            used[event.tenant] += event.seconds
        report(
            "20 ms beside 400 ms tasks, gap in worker time", "%", 100 * (max(used.values()) / min(used.values()) - 1)
        )


def idle():
    """What a worker asks of Redis while every tenant is held by a limit."""
    tenants, seconds = scaled(2000), scaled(12)
    with fleet_of(OURS, tenancy_tiers={"free": {"rate_limit": "1/h"}}) as fleet:
        send_all(fleet.work, [(f"free-{number % tenants}",) for number in range(5 * tenants)])
        start_worker(fleet, pool="prefork", size=4)
        fleet.wait("ran", tenants)
        time.sleep(1)
        before = fleet.redis.commands_run()
        time.sleep(seconds)
        commands = fleet.redis.commands_run() - before
        report(f"Redis commands of an idle worker, {tenants:,} tenants held", "a second", commands / seconds)


def recovery(lease=3):
    """How soon a killed worker's tasks run again."""
    from celery_tenancy import Tenancy

    with fleet_of(OURS, tenancy_lease=lease, tenancy_tiers={"free": {"concurrency": 2}}) as fleet:
        doomed = start_worker(fleet, pool="prefork", size=4)
        send_all(fleet.listens, [("free-1",)] * 4)
        fleet.wait("listening", 2)
        start_worker(fleet, pool="prefork", size=4)
        doomed.signal(signal.SIGKILL)
        killed, running = time.time(), []
        while len(fleet.history("listening")) < 4:
            running.append(Tenancy(fleet.app).tenant("free-1").running)
            time.sleep(0.01)
        report("from SIGKILL until its tasks run again", "leases", (fleet.history("listening")[3].at - killed) / lease)
        report("most running meanwhile, under a cap of 2", "tasks", max(running))
