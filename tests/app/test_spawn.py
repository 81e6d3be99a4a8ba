"""Children that are spawned, as on macOS, inherit nothing from their worker."""

import celery
import pytest
from celery import chord

from celery_tenancy import tenant_context
from tests.harness.processes import PATIENCE, until

pytestmark = pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery 5.6 only forks.")


@pytest.fixture
def spawning():
    return {"worker_pool_start_method": "spawn", "worker_proc_alive_timeout": PATIENCE, "worker_lost_wait": 0.5}


def test_tenants_canvases_retries_and_aborts_work_in_a_spawned_child(any_fleet, spawning):
    fleet = any_fleet(**spawning)
    worker = fleet.worker(pool="prefork", size=1)
    fleet.tenancy.set_tier("acme", "pro")
    assert fleet.keyed.delay("acme").get(PATIENCE) == ["acme", "pro"]
    child = next(each for each in worker.children() if each.pid == fleet.history("start")[0].pid)
    assert "spawn_main" in " ".join(child.cmdline())

    with tenant_context("acme"):
        assert chord([fleet.add.s(1), fleet.plain_add.s(2)], fleet.add.s()).delay().get(PATIENCE) == 3
        retried = fleet.scripted.delay("retry", ["retry-after", 0.1])
    retried.get(PATIENCE)
    assert [each.checkpoint for each in fleet.history("start", id=retried.id)] == [None, 0, 0]
    assert {each.tenant for each in fleet.history("start")} == {"acme"}

    revoked = fleet.listens.delay()
    fleet.wait("start", id=revoked.id)
    revoked.revoke()
    until(lambda: revoked.state == "REVOKED", "the revoke")

    interrupted = fleet.listens.delay()
    fleet.wait("start", id=interrupted.id)
    assert worker.stop() == 0
    assert [each.reason for each in fleet.history("fired")] == ["revoked", "shutdown"]


def test_a_spawned_child_that_dies_is_replaced_and_its_task_resumes(make_fleet, spawning):
    fleet = make_fleet(**spawning)
    fleet.worker(pool="prefork", size=1)
    fleet.scripted.delay("die").get(PATIENCE)
    assert [each.checkpoint for each in fleet.history("start")] == [None, "before death"]
