"""No-op tasks a second, drained from a backlog that was filled before the worker started."""

import sys
from types import SimpleNamespace

from tests.harness.history import History
from tests.harness.processes import Process, until

from .bench import (
    MARK_EVERY,
    OURS,
    PLAIN,
    alternating,
    fleet_of,
    rate_of_marks,
    report,
    scratch_redis,
    start_worker,
)


def drain(project, pool="threads", size=8, count=20_000, tenants=100, payload=None, **config):
    with fleet_of(project, **config) as fleet:
        memory, cpu = fleet.redis.client.info("memory")["used_memory"], fleet.redis.cpu_seconds()
        for number in range(count):
            fleet.noop.delay(f"free-{number % tenants}", number % MARK_EVERY == 0, payload)
        memory, sent_cpu = fleet.redis.client.info("memory")["used_memory"] - memory, fleet.redis.cpu_seconds()
        start_worker(fleet, pool=pool, size=size)
        until(lambda: len(fleet.history("mark")) >= count // MARK_EVERY, "the backlog to drain", 600, pause=0.2)
        return SimpleNamespace(
            rate=rate_of_marks(fleet.history("mark")),
            send_cpu=(sent_cpu - cpu) / count * 1e6,
            cpu=(fleet.redis.cpu_seconds() - cpu) / count * 1e6,
            memory=memory / count,
        )


def compare(name, rounds=1, ours=None, **options):
    contenders = [lambda: drain(OURS, **options, **(ours or {})).rate, lambda: drain(PLAIN, **options).rate]
    report(name, "tasks/s", *alternating(contenders, rounds))


def throughput():
    compare("prefork -c 8", rounds=3, pool="prefork")
    compare("threads -c 8", rounds=3)


def breadth():
    for pool, size in (("prefork", 2), ("prefork", 64), ("threads", 2), ("threads", 64), ("gevent", 64), ("solo", 1)):
        compare(f"{pool} -c {size}", pool=pool, size=size, count=10_000)
    compare("prefork -c 8, storing results", pool="prefork", count=10_000, results_too=True)
    compare("prefork -c 8, 100 kB bodies", pool="prefork", count=3000, payload="x" * 100_000)


def redis_cost():
    ours, plain = drain(OURS), drain(PLAIN)
    report("Redis CPU a task: send, start and finish", "µs", ours.cpu, plain.cpu)
    report("of which the send", "µs", ours.send_cpu, plain.send_cpu)
    report("Redis memory a waiting task", "bytes", ours.memory, plain.memory)


def tenants():
    few = drain(OURS, tenants=10, count=40_000).rate
    report("threads -c 8, 10,000 tenants", "tasks/s", drain(OURS, tenants=10_000, count=40_000).rate, few, "10 tenants")
    many = drain(OURS, tenants=100_000, count=200_000)
    report("threads -c 8, 100,000 tenants", "tasks/s", many.rate, few, "10 tenants")
    report("Redis memory a waiting task, 2 tasks a tenant", "bytes", many.memory)


def drain_peer(peer, count=20_000):
    module = "benchmarks.projects.peers"
    with scratch_redis() as scratch:
        history = History(f"{scratch.folder}/history")
        env = {"PEER": peer, "PEER_URL": scratch.server.url, "PEER_HISTORY": str(history.path)}
        sender = Process([sys.executable, "-m", module, "send", count, MARK_EVERY], f"{scratch.folder}/send", env)
        assert sender.popen.wait() == 0, sender.log()
        command = [module, "work"] if peer == "bullmq" else ["dramatiq", module, "--processes", 1, "--threads", 8]
        worker = Process([sys.executable, "-m", *command], f"{scratch.folder}/worker", env)
        try:
            until(lambda: len(history("mark")) >= count // MARK_EVERY, f"{peer} to drain", 120, pause=0.2)
        finally:
            worker.kill()
        return rate_of_marks(history("mark"))


def peers():
    contenders = [lambda: drain(OURS).rate, lambda: drain_peer("dramatiq"), lambda: drain_peer("bullmq")]
    ours, dramatiq, bullmq = alternating(contenders, 3)
    report("one process, 8 at once, beside Dramatiq", "tasks/s", ours, dramatiq, "Dramatiq")
    report("one process, 8 at once, beside BullMQ", "tasks/s", ours, bullmq, "BullMQ")
