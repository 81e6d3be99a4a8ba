"""A project that tests with pytest-celery can keep its ``celery_setup``, with local processes for containers."""

from types import SimpleNamespace

import pytest
from pytest_celery import CeleryTestBackend, CeleryTestBroker, CeleryTestWorker


def container_for(process, url=None):
    config = {"url": url, "host_url": url}
    return SimpleNamespace(
        name=process.log_path.stem,
        celeryconfig=config,
        logs=process.log,
        ready=lambda: process.alive,
        teardown=lambda: None,
    )


@pytest.fixture
def celery_broker(redis_server):
    return CeleryTestBroker(container_for(redis_server, redis_server.url))


@pytest.fixture
def celery_backend(redis_server):
    return CeleryTestBackend(container_for(redis_server, redis_server.url))


@pytest.fixture
def celery_worker(make_fleet):
    fleet = make_fleet()
    return CeleryTestWorker(container_for(fleet.worker(pool="prefork", size=1)), fleet.app)


def test_celery_setup_runs_a_tenants_task(celery_setup):
    assert celery_setup.ready()
    result = celery_setup.app.send_task("keyed", ["acme"])
    assert result.get(20) == ["acme", "free"]
    celery_setup.worker.assert_log_exists(f"Task keyed[{result.id}] succeeded")
