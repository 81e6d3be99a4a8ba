"""Who waits, and who gets the workers."""

import signal
import time
from collections import Counter

import psutil

from tests.harness.processes import until

from .bench import OURS, PLAIN, WEIGHTS, fleet_of, report, send_all, start_worker, worst_share_error


def quiet_tenants_wait(project, flood, probes):
    """The longest, in milliseconds; and the worker's memory in MB."""
    with fleet_of(project) as fleet:
        send_all(fleet.work, [("free-flood", 0.02)] * flood)
        worker = start_worker(fleet, pool="prefork", size=4)
        fleet.wait("ran", 20)
        waits = []
        for number in range(probes):
            sent = time.time()
            fleet.work.delay(f"free-quiet{number}")
            waits.append(fleet.wait("ran", tenant=f"free-quiet{number}", timeout=120)[0].at - sent)
        return max(waits) * 1000, psutil.Process(worker.pid).memory_info().rss / 2**20


def noisy_neighbour():
    plain, _ = quiet_tenants_wait(PLAIN, 2000, 1)
    small, small_memory = quiet_tenants_wait(OURS, 10_000, 30)
    large, large_memory = quiet_tenants_wait(OURS, 100_000, 30)
    report("longest of 30 waits behind 10,000 tasks", "ms", small, plain, "plain Celery behind 2,000")
    report("longest of 30 waits behind 100,000 tasks", "ms", large)
    report("worker memory with 100,000 waiting", "MB", large_memory, small_memory, "10,000 waiting")


def weighted_shares(count=5200, seconds=0.005, **config):
    with fleet_of(OURS, **config) as fleet:
        send_all(fleet.work, [(tenant, seconds) for tenant in WEIGHTS for _ in range(count)])
        start_worker(fleet, pool="prefork", size=4)
        until(lambda: len(fleet.history("ran")) >= count, timeout=120, pause=0.5)
        return worst_share_error(Counter(event.tenant for event in fleet.history("ran")[100:count]), WEIGHTS)


def shares():
    report("weights 1:5:20, worst error of a share", "%", weighted_shares())
    with fleet_of(OURS) as fleet:
        send_all(fleet.work, [("free-quick", 0.02)] * 3000 + [("free-slow", 0.4)] * 300)
        start_worker(fleet, pool="prefork", size=4)
        until(lambda: len(fleet.history("ran")) >= 1500, timeout=120, pause=0.5)
        used = Counter()
        for event in fleet.history("ran"):
            used[event.tenant] += event.seconds
        report(
            "20 ms beside 400 ms tasks, gap in worker time", "%", 100 * (max(used.values()) / min(used.values()) - 1)
        )


def idle():
    with fleet_of(OURS, tenancy_tiers={"free": {"rate_limit": "1/h"}}) as fleet:
        send_all(fleet.work, [(f"free-{number % 2000}",) for number in range(10_000)])
        start_worker(fleet, pool="prefork", size=4)
        fleet.wait("ran", 2000)
        time.sleep(1)
        before = fleet.redis.commands_run()
        time.sleep(12)
        report(
            "Redis commands of an idle worker, 2,000 tenants held",
            "a second",
            (fleet.redis.commands_run() - before) / 12,
        )


def recovery(lease=3):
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
