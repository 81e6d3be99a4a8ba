"""Sends that are too large for one script."""

import re

import pytest
from celery import group
from kombu.exceptions import OperationalError

from tests.harness.processes import free_port
from tests.harness.simulation import ScriptWorker


def test_a_large_message_never_passes_through_a_script(make_fleet, redis_server):
    fleet, client, body = make_fleet(result_backend=None), redis_server.client, "x" * 2**20
    worker = ScriptWorker(fleet.app)
    client.config_set("slowlog-log-slower-than", 0, "slowlog-max-len", 10_000)
    fleet.echo.delay(body)
    (claim,) = worker.claim()
    worker.settle(claim)
    assert claim.label == body
    # The log says how much of a long argument it left out.
    commands = [entry["command"] for entry in client.slowlog_get(10_000)]
    assert [each.split()[0] for each in commands if re.search(rb"\d{7} more bytes", each)] == [b"SET"]


def test_a_big_group_that_the_broker_refuses_leaves_nothing(make_fleet, redis_server):
    fleet = make_fleet(
        broker_url=f"redis://127.0.0.1:{free_port()}",
        tenancy_redis_url=redis_server.url,
        tenancy_backlog="broker",
        result_backend=None,
        task_publish_retry=False,
        broker_transport_options={"max_retries": 0},
    )
    with pytest.raises(OperationalError):
        group(fleet.work.s() for _ in range(9000)).apply_async(tenant="acme")
    assert [(queue.waiting, queue.runnable) for queue in fleet.tenancy.queues()] == [(0, 0)]
    assert fleet.tenancy.tenants() == []
    fleet.assert_tidy()
