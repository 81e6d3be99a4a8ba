"""``async def`` tasks on real workers. The cases share one worker for each pool."""

import sys
from concurrent.futures import CancelledError

import pytest
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded

from celery_tenancy import Tenancy
from tests.conftest import TIERS
from tests.harness.fleet import Fleet
from tests.harness.processes import PATIENCE, until
from tests.harness.servers import RedisServer

SIZES = {"threads": 50, "gevent": 50, "prefork": 1, "solo": 1}


def fleet_on(folder, server):
    config = {"broker_url": server.url, "result_backend": server.url, "tenancy_tiers": TIERS}
    return Fleet(folder, "tests.tasks.async_project", **config)


@pytest.fixture(scope="module", params=SIZES)
def fleet(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("async")
    server = RedisServer(folder)
    try:
        with fleet_on(folder, server) as fleet:
            fleet.pool, fleet.size = request.param, SIZES[request.param]
            worker = fleet.worker(pool=fleet.pool, size=fleet.size)
            yield fleet
            assert "never awaited" not in worker.log()
    finally:
        server.kill()


def started(fleet, result):
    fleet.wait("start", id=result.id)
    return result


def test_tasks_run_at_once_and_each_sees_its_own_request_and_tenant(fleet):
    results = {f"pro-{number}": fleet.meets.delay(f"pro-{number}", fleet.size) for number in range(fleet.size)}
    for tenant, result in results.items():
        assert result.get(PATIENCE) == [[result.id, result.id, tenant, "pro"]] * 3


def test_one_loop_lasts_from_task_to_task(fleet):
    (pid, uses), second = fleet.which_loop.delay().get(PATIENCE), fleet.which_loop.delay().get(PATIENCE)
    assert second == [pid, uses + 1]
    result = fleet.runs_coroutine.delay()
    assert result.get(PATIENCE) == [result.id, uses + 1]


def test_sends_inherit_the_tenant_and_get_their_tier(fleet):
    parent = fleet.sends.apply_async(tenant="pro-1")
    children = [fleet.wait("start", id=each)[0] for each in parent.get(PATIENCE)]
    expected = [("pro-1", "pro"), ("enterprise-1", "enterprise"), ("enterprise-2", "enterprise")]
    assert [(each.tenant, each.tier) for each in children] == expected
    assert [each.id for each in parent.children] == parent.result


def test_awaiting_a_task_runs_it_under_its_own_tenant(fleet):
    result = fleet.calls.apply_async(tenant="pro-1")
    inner, afterwards = result.get(PATIENCE)
    assert inner == [["enterprise-1", "enterprise"], ["free-1", "free"]]
    assert afterwards == [result.id, result.id, "pro-1", "pro"]


def test_each_way_to_retry_keeps_the_checkpoint(fleet):
    assert fleet.stumbles.apply_async(tenant="pro-1").get(PATIENCE) == [3, 2, "pro-1"]


def test_a_stray_cancellation_is_a_failure_and_not_a_death(fleet):
    with pytest.raises(CancelledError):
        fleet.raises.delay("cancelled").get(PATIENCE)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs TaskGroup")
def test_a_retry_inside_a_task_group_is_a_retry(fleet):
    assert fleet.raises.delay("retry in a group").get(PATIENCE) == 1


def test_starmap_runs_the_coroutines(fleet):
    results = fleet.meets.starmap([("pro-1",), ("free-1",)]).delay().get(PATIENCE)
    assert [views[0][2] for views in results] == ["pro-1", "free-1"]


def test_a_revoke_cancels_only_a_scope(fleet):
    scoped = started(fleet, fleet.sleeps.delay("scope"))
    scoped.revoke()
    with pytest.raises(TaskRevokedError):
        scoped.get(PATIENCE)
    unscoped = started(fleet, fleet.sleeps.delay("sleep", "gate"))
    assert Tenancy(fleet.app).cancel(unscoped.id)
    (fleet.folder / "gate").touch()
    unscoped.get(PATIENCE)
    assert not fleet.history("cancelled", id=unscoped.id)


def test_a_soft_time_limit_cancels(fleet):
    with pytest.raises(SoftTimeLimitExceeded):
        fleet.sleeps_briefly.delay().get(PATIENCE)
    assert fleet.sleeps.apply_async(["gives up"], soft_time_limit=0.2).get(PATIENCE) == "partial"


def test_a_hard_time_limit_ends_a_coroutine_that_ignores_cancellation(fleet):
    result = fleet.sleeps_again.apply_async(["stubborn"], time_limit=0.2)
    with pytest.raises(TimeLimitExceeded):
        result.get(PATIENCE)
    if fleet.pool != "prefork":
        assert len(fleet.history("end", id=result.id)) == 1
    assert fleet.which_loop.delay().get(PATIENCE)


def test_terminate_cancels(fleet):
    result = started(fleet, fleet.sleeps.delay())
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        result.get(PATIENCE)
    until(lambda: fleet.history("cancelled", id=result.id), "the coroutine to be cancelled")
    assert fleet.which_loop.delay().get(PATIENCE)


def test_shutdown_returns_a_task_with_its_checkpoint_and_the_workers_own_time_limit_applies(tmp_path, redis_server):
    with fleet_on(tmp_path, redis_server) as fleet:
        worker, result = fleet.worker(), fleet.sleeps.delay("scope")
        started(fleet, result)
        assert worker.stop() == 0
        fleet.worker("--soft-time-limit", 0.2)
        with pytest.raises(SoftTimeLimitExceeded):
            result.get(PATIENCE)
        assert [event.checkpoint for event in fleet.history("start")] == [None, "waiting"]
