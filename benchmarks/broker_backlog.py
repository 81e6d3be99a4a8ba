"""The broker backlog, on Redis and on RabbitMQ."""

import contextlib
import functools
import uuid

from tests.harness.servers import RabbitMQ

from .fairness import weighted_shares
from .fleets import OURS, scratch_rabbitmq
from .measuring import report, scaled, wanted
from .rates import RUN_FIGURES, limited_run
from .sending import compare_senders, delays
from .throughput import beside_celery


def brokers():
    """Each broker's name, and a function for its settings. RabbitMQ starts only when a row asks for them."""
    yield "Redis", lambda: {"tenancy_backlog": "broker"}
    if RabbitMQ.program() is None:
        print("  rabbitmq-server is not installed, so RabbitMQ is not measured.")
        return
    with contextlib.ExitStack() as stack:
        url = functools.cache(lambda: stack.enter_context(scratch_rabbitmq()).url)
        yield (
            "RabbitMQ",
            lambda: {"tenancy_backlog": "broker", "broker_url": url(), "task_default_queue": uuid.uuid4().hex},
        )


def broker_backlog():
    """The broker backlog's speed on Redis and RabbitMQ, beside plain Celery on the same broker."""
    for name, config in brokers():
        for pool in ("prefork", "threads"):
            if wanted(row := f"{name}, {pool} -c 8"):
                beside_celery(row, pool, 8, count=10_000, **config())
        # The one on Redis is a row of ``sending``.
        if name != "Redis" and wanted(row := f"{name}, delay()"):
            compare_senders(row, "tasks/s", delays, **config())


def broker_limits():
    """The broker backlog's shares and rate limits, on Redis and RabbitMQ."""
    for name, config in brokers():
        if wanted(row := f"{name}, weights 1:5:20: worst error of a share"):
            report(row, "%", weighted_shares(2600, **config()))
        count = scaled(200, 30)
        if wanted(row := f"{name}, {count} tasks at 10/s"):
            run = limited_run(OURS, count, 10, **config())
            for field, words in RUN_FIGURES.items():
                report(f"{row}: {words}", "", getattr(run, field))
