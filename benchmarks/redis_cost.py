"""Redis's CPU time and memory for a task, and so how many tasks one Redis can carry."""

import time
from functools import partial
from types import SimpleNamespace

from tests.harness.processes import until

from .draining import drain
from .fleets import OURS, PLAIN, fleet_of, lone_fleet, send_all, start_worker
from .measuring import CELERY, THIS, compare, in_a_process, report, scaled, wanted
from .projects.loads import calls

FIGURES = {
    "cpu": "µs of Redis's CPU to send, start and finish a task",
    "send_cpu": "µs of that for the send",
    "carried": "tasks/s that one Redis can carry, at a whole core",
    "memory": "bytes of Redis's memory for a waiting task",
}


def used_memory(fleet):
    return fleet.redis.client.info("memory")["used_memory"]


def cost_of_sending(project, **config):
    with lone_fleet(project, **config) as fleet:
        noop, count = fleet.noop, scaled(4000)
        # Leaves out what is paid once: for the connection, the scripts and each tenant.
        for args in calls(100):
            noop.delay(*args)
        memory, cpu = used_memory(fleet), fleet.redis.cpu_seconds()
        for args in calls(count):
            noop.delay(*args)
        return (fleet.redis.cpu_seconds() - cpu) / count * 1e6, (used_memory(fleet) - memory) / count


def cost(project, *pool, **config):
    send_cpu, memory = in_a_process(cost_of_sending, project, **config)
    cpu = send_cpu + drain(project, *pool, **config).cpu
    return SimpleNamespace(cpu=cpu, send_cpu=send_cpu, carried=1e6 / cpu, memory=memory)


def cost_in_a_trickle(project):
    """The worst case: each task finds the worker idle, and shares no call with another."""
    with lone_fleet(project) as fleet:
        start_worker(fleet, pool="prefork", size=8)
        count, cpu = scaled(300, 10), fleet.redis.cpu_seconds()
        for args in calls(count, every=1):
            fleet.noop.delay(*args)
            time.sleep(0.01)
        until(lambda: len(fleet.history("mark")) == count, "the last task")
        return (fleet.redis.cpu_seconds() - cpu) / count * 1e6


def redis_cost():
    """What a task costs Redis, beside plain Celery, and what one Redis can carry."""
    for pool in ("prefork", "threads"):
        sides = {THIS: partial(cost, OURS, pool, 8), CELERY: partial(cost, PLAIN, pool, 8)}
        compare(f"Redis, {pool} -c 8", FIGURES, sides)
    sides = {THIS: OURS, CELERY: PLAIN}
    sides = {side: partial(in_a_process, cost_in_a_trickle, project) for side, project in sides.items()}
    compare("Redis, one task at a time", FIGURES["cpu"], sides)
    count = scaled(100_000)
    if wanted(row := f"memory for a waiting task, with {count:,} tenants of 2 tasks each"):
        with fleet_of(OURS) as fleet:
            memory = used_memory(fleet)
            send_all(fleet.noop, calls(2 * count, count))
            report(row, "bytes", (used_memory(fleet) - memory) / (2 * count))


def usage_cost():
    """What counting usage costs Redis."""
    sides = {"with usage": partial(cost, OURS), "without": partial(cost, OURS, tenancy_usage_ttl=0)}
    compare("usage, threads -c 8", {"cpu": FIGURES["cpu"]}, sides)
