"""What the benchmarks share."""

import contextlib
import statistics
import tempfile
import time
from types import SimpleNamespace

from celery import group

from tests.harness.fleet import Fleet
from tests.harness.servers import RabbitMQ, RedisServer

PLAIN, OURS = "benchmarks.projects.plain", "benchmarks.projects.ours"
TIER_NAMES = ("free", "pro", "enterprise")
WEIGHTS = {"free-1": 1, "pro-1": 5, "enterprise-1": 20}

#: One task in this many writes down when it ran. It is prime, so that every tenant has its part in them.
MARK_EVERY = 101

results = []


def report(name, unit, ours, peer=None, peer_name="plain Celery"):
    def shown(value):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"

    results.append({"name": name, "unit": unit, "ours": ours, "peer": peer, "peer_name": peer and peer_name})
    beside = f"   {peer_name}: {shown(peer)}   ratio {ours / peer:.3g}" if peer else ""
    print(f"  {name:<62} {shown(ours):>9} {unit:<9}{beside}", flush=True)


@contextlib.contextmanager
def scratch_redis():
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(folder)
        try:
            yield SimpleNamespace(folder=folder, server=server)
        finally:
            server.kill()


@contextlib.contextmanager
def scratch_rabbitmq():
    with tempfile.TemporaryDirectory() as folder:
        server = RabbitMQ(folder)
        try:
            yield server
        finally:
            server.kill()


@contextlib.contextmanager
def fleet_of(project, results_too=False, **config):
    """A project on a Redis of its own."""
    with scratch_redis() as scratch:
        url = scratch.server.url
        config = {"broker_url": url, **({"result_backend": url} if results_too else {}), **config}
        if project == OURS and not config["broker_url"].startswith("redis"):
            config["tenancy_redis_url"] = url
        with Fleet(scratch.folder, project, **config) as fleet:
            fleet.redis = scratch.server
            fleet.app.set_current()
            yield fleet


def start_worker(fleet, *options, **more):
    return fleet.worker(*options, level="WARNING", **more)


def send_all(task, calls):
    """Quickly, and without subscribing to each result."""
    calls = list(calls)
    for start in range(0, len(calls), 5000):
        group(task.s(*args) for args in calls[start : start + 5000]).apply_async()


def rate_of_marks(marks):
    """Tasks a second, leaving out the first and last tenth of the run."""
    times = sorted(mark.at for mark in marks)
    middle = times[len(times) // 10 : -len(times) // 10]
    return (len(middle) - 1) * MARK_EVERY / (middle[-1] - middle[0])


def per_call(call, count):
    started = time.perf_counter()
    for number in range(count):
        call(number)
    return (time.perf_counter() - started) / count


def alternating(contenders, rounds=5):
    """The median of each contender, from rounds in which they take turns."""
    return [
        statistics.median(each) for each in zip(*[[run() for run in contenders] for _ in range(rounds)], strict=True)
    ]


def worst_share_error(amounts, expected):
    """In percent of each one's own share."""
    total, whole = sum(amounts.values()), sum(expected.values())
    return 100 * max(abs(amounts[name] / total / (part / whole) - 1) for name, part in expected.items())
