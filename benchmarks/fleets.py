"""Servers, apps and workers for a benchmark to measure."""

import contextlib
import sys
import tempfile
from pathlib import Path

from celery import group

from tests.harness.fleet import Fleet
from tests.harness.processes import Process
from tests.harness.servers import RabbitMQ, RedisServer

from .proxy import DelayProxy

PLAIN, OURS, KEYED = "benchmarks.projects.plain", "benchmarks.projects.ours", "benchmarks.projects.keyed"
WEIGHTS = {"free-1": 1, "pro-1": 5, "enterprise-1": 20}


class PlainFleet(Fleet):
    def start(self, name, *words, env=None, **changes):
        command = [sys.executable, "-m", "benchmarks.plain_celery", "-A", f"{self.project}:app", *words]
        self.processes.append(Process(command, self.folder / f"{name}.log", {**self.env(**changes), **(env or {})}))
        return self.processes[-1]


@contextlib.contextmanager
def scratch_redis(snapshot=None):
    with tempfile.TemporaryDirectory() as folder:
        if snapshot:
            Path(folder, "dump.rdb").write_bytes(snapshot)
        server = RedisServer(folder, "--dir", folder)
        server.folder = Path(folder)
        try:
            yield server
        finally:
            server.kill()


def snapshot_of(server):
    server.client.save()
    return (server.folder / "dump.rdb").read_bytes()


@contextlib.contextmanager
def scratch_rabbitmq():
    with tempfile.TemporaryDirectory() as folder:
        server = RabbitMQ(folder)
        try:
            yield server
        finally:
            server.kill()


@contextlib.contextmanager
def fleet_on(server, project, distance=0, results_too=False, **config):
    """A project that is a round trip of ``distance`` milliseconds from this Redis."""
    with DelayProxy(server.port, distance) if distance else contextlib.nullcontext(server) as entrance:
        url = entrance.url
        config = {"broker_url": url, **({"result_backend": url} if results_too else {}), **config}
        if project == PLAIN:
            config = {name: value for name, value in config.items() if not name.startswith("tenancy_")}
        elif not config["broker_url"].startswith("redis"):
            config["tenancy_redis_url"] = url
        with (PlainFleet if project == PLAIN else Fleet)(server.folder, project, **config) as fleet:
            fleet.redis, fleet.entrance = server, entrance
            fleet.app.set_current()
            yield fleet


@contextlib.contextmanager
def fleet_of(project, snapshot=None, **config):
    """A project on a Redis of its own."""
    with scratch_redis(snapshot) as server, fleet_on(server, project, **config) as fleet:
        yield fleet


@contextlib.contextmanager
def lone_fleet(project, **config):
    """For a process in which the sender is timed."""
    with fleet_of(project, **config) as fleet:
        yield fleet
    assert project != PLAIN or "celery_tenancy" not in sys.modules


def start_worker(fleet, *options, **more):
    return fleet.worker(*options, level="WARNING", **more)


def fail_all(app, queue="celery"):
    """Fails what waits in the queue, without running it."""
    from celery_tenancy.model.outcomes import Failed
    from tests.harness.simulation import ScriptWorker

    worker, error = ScriptWorker(app, [queue]), Failed("HTTPError", "503", "Traceback" * 50)
    claims = worker.claim(64)
    while claims:
        claims = worker.claim(64, [worker.settlement(claim, error) for claim in claims])
    worker.renew(lease=0)


def send_all(task, calls):
    """Quickly, and without subscribing to each result."""
    calls = list(calls)
    for start in range(0, len(calls), 5000):
        group(task.s(*args) for args in calls[start : start + 5000]).apply_async()
