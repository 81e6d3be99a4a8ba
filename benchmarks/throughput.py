"""Tasks a second, from 100 tenants' backlog."""

from functools import partial

from .draining import BACKLOG, PEERS, drain, drain_peer
from .fleets import OURS, PLAIN
from .measuring import CELERY, THIS, compare

RATE = {"rate": "tasks/s"}


def beside_celery(row, *pool, peers=None, **how):
    sides = {THIS: partial(drain, OURS, *pool, **how), CELERY: partial(drain, PLAIN, *pool, **how)}
    compare(row, RATE, sides | (peers or {}))


def dramatiq(processes, threads, **load):
    return partial(drain_peer, "dramatiq", "dramatiq", PEERS, "--processes", processes, "--threads", threads, **load)


def throughput():
    """No-op tasks on the usual pools, beside plain Celery, potatoq and Dramatiq."""
    potatoq = partial(drain_peer, "potatoq", "potatoq", "-A", f"{PEERS}:app", "worker", "-c", 8, "-l", "WARNING")
    others = {"potatoq -c 8": potatoq, "Dramatiq, 2 processes": dramatiq(2, 8)}
    beside_celery("prefork -c 8", "prefork", 8, peers=others)
    beside_celery("threads -c 8", "threads", 8)
    beside_celery("prefork -c 8, storing results", "prefork", 8, count=12_000, results_too=True)
    beside_celery("prefork -c 2", "prefork", 2)
    beside_celery("solo", "solo", 1)


def breadth():
    """No-op tasks on other pools, and with large arguments."""
    for pool, size in (("prefork", 64), ("threads", 2), ("threads", 64), ("gevent", 64)):
        beside_celery(f"{pool} -c {size}", pool, size)
    beside_celery("prefork -c 8, 100 kB bodies", "prefork", 8, count=3000, body=100_000)


def peers():
    """No-op tasks in one process, beside Dramatiq and BullMQ."""
    bullmq = partial(drain_peer, "bullmq", PEERS, "work")
    compare("one process, 8 at once", RATE, {THIS: partial(drain, OURS), "Dramatiq": dramatiq(1, 8), "BullMQ": bullmq})


def tenants():
    """No-op tasks from many tenants, beside few."""
    sides = {
        f"{count:,} tenants": partial(drain, OURS, tenants=count, count=max(2 * count, BACKLOG))
        for count in (100_000, 10_000, 10)
    }
    compare("threads -c 8, by tenants", RATE, sides)


def async_tasks():
    """Tasks that each await 100 ms, 500 at once in one process, which allows 5,000 a second at most."""
    load = {"task": "waits", "count": 10_000}
    taskiq = ["taskiq", "worker", f"{PEERS}:broker", "--workers", 1, "--max-async-tasks", 500, "--log-level", "WARNING"]
    sides = {
        THIS: partial(drain, "benchmarks.projects.awaiting", "threads", 500, **load),
        "Taskiq": partial(drain_peer, "taskiq", *taskiq, **load),
        "Dramatiq": dramatiq(1, 500, **load),
    }
    compare("await 100 ms, threads -c 500", RATE, sides)
