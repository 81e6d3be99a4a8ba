"""The broker backlog, on Redis and on RabbitMQ."""

import uuid

from tests.harness.servers import RabbitMQ

from .bench import OURS, report, scratch_rabbitmq
from .fairness import weighted_shares
from .rates import limited_run, report_run
from .throughput import compare

IN_BROKER = {"tenancy_backlog": "broker"}


def measure(name, **config):
    def fresh():
        return {"task_default_queue": f"bench{uuid.uuid4().hex[:8]}", **config}

    report(f"{name}: weights 1:5:20, worst error of a share", "%", weighted_shares(2600, **IN_BROKER, **fresh()))
    report_run(f"{name}: 200 tasks at 10/s", limited_run(OURS, 200, 10, **IN_BROKER, **fresh()))
    for pool in ("prefork", "threads"):
        compare(f"{name}: {pool} -c 8", rounds=3, ours=IN_BROKER, pool=pool, count=10_000, **fresh())


def broker_backlog():
    measure("Redis")
    if RabbitMQ.program() is None:
        print("  rabbitmq-server is not installed, so RabbitMQ is not measured.")
        return
    with scratch_rabbitmq() as server:
        measure("RabbitMQ", broker_url=server.url)
