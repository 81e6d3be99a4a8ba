"""SQS as the broker, played by moto on loopback."""

import sys

import pytest

from tests.harness.processes import PATIENCE, Process, free_port

pytestmark = pytest.mark.sqs

REGION = "us-east-1"


@pytest.fixture
def sqs(tmp_path, cleanup, monkeypatch):
    import boto3

    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    made_up = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_ENDPOINT_URL": endpoint}
    for name, value in {**made_up, "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "*", "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    cleanup(Process(command, tmp_path / "moto.log")).wait_for_log("Running on")
    return boto3.client("sqs", region_name=REGION, endpoint_url=endpoint)


@pytest.fixture
def sqs_fleet(sqs, make_fleet, redis_server):
    def make(predefined=(), **config):
        options = {"region": REGION, "is_secure": False, "wait_time_seconds": 1, "polling_interval": 0.05}
        if predefined:
            urls = {name: sqs.create_queue(QueueName=name)["QueueUrl"] for name in predefined}
            options["predefined_queues"] = {name: {"url": url} for name, url in urls.items()}
        url = sqs.meta.endpoint_url.replace("http://", "sqs://test:test@")
        return make_fleet(
            broker_url=url, broker_transport_options=options, tenancy_redis_url=redis_server.url, **config
        )

    return make


def queues_of(sqs):
    return {url.rpartition("/")[2] for url in sqs.list_queues().get("QueueUrls", ())}


def test_a_fifo_queue_stays_fifo(sqs, sqs_fleet):
    fleet = sqs_fleet(task_default_queue="jobs.fifo", tenancy_tiers={"free": {}})
    results = [fleet.keyed.apply_async(["acme", number], MessageGroupId="one") for number in range(8)]
    fleet.worker(pool="prefork", size=1)
    results[-1].get(PATIENCE)
    assert fleet.labels() == list(range(8))
    assert queues_of(sqs) == {"jobs.fifo", "jobs-free.fifo"}


def test_a_task_that_a_limit_holds_back_in_a_fifo_queue_is_not_taken_for_a_duplicate(sqs_fleet):
    fleet = sqs_fleet(task_default_queue="jobs.fifo", tenancy_tiers={"free": {"rate_limit": "1/2s"}})
    results = [fleet.keyed.apply_async(["acme", label], MessageDeduplicationId=label) for label in "ab"]
    fleet.worker()
    assert [result.get(PATIENCE)[0] for result in results] == ["acme", "acme"]
    assert fleet.history("rate_limited")


def test_the_broker_backlog_names_the_queues_that_it_needs(sqs_fleet):
    tiers = {"free": {}, "pro": {"weight": 5}}
    worker = sqs_fleet(["celery", "celery-pro"], tenancy_tiers=tiers).worker(wait=False)
    assert worker.popen.wait(PATIENCE) != 0
    assert "Add celery-free to predefined_queues" in worker.log()
    fleet = sqs_fleet(["celery", "celery-pro", "celery-free"], tenancy_tiers=tiers)
    fleet.worker()
    assert fleet.keyed.delay("acme").get(PATIENCE) == ["acme", "free"]


@pytest.mark.parametrize("predefined", [["celery"], []])
def test_the_redis_backlog_needs_no_queue(sqs, sqs_fleet, predefined):
    tiers = {"free": {}, "pro": {"weight": 5, "queue": "pro"} if predefined else {"weight": 5}}
    fleet = sqs_fleet(predefined, tenancy_backlog="redis", tenancy_tiers=tiers)
    fleet.tenancy.set_tier("beta", "pro")
    fleet.worker()
    assert [fleet.keyed.delay(tenant).get(PATIENCE)[1] for tenant in ("acme", "beta")] == ["free", "pro"]
    assert fleet.plain.delay("plain").get(PATIENCE) == "plain"
    assert queues_of(sqs) == {"celery"}
