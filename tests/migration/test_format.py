"""What a release stored in Redis must open in every later one, and no release may touch a newer format."""

import pytest
import redis

from celery_tenancy import Draining, RateLimiter, RateLimitError
from celery_tenancy.app.extension import extension_of
from celery_tenancy.model.errors import FormatError
from celery_tenancy.store import clock, reports
from tests.conftest import TIERS
from tests.harness.processes import PATIENCE, until
from tests.harness.servers import RedisCluster

from .conftest import finish
from .dumps import CONFIG, LARGE, OLD, restore


def result_of(fleet, task_id):
    return fleet.app.AsyncResult(task_id).get(PATIENCE, propagate=False)


def test_a_small_store_opens_whole(make_fleet):
    limited = [{"rate": "1/h", "name": "slow", "by": "user"}]
    fleet = make_fleet(tenancy_tiers=TIERS, limited=limited, slots=CONFIG["slots"])
    tenancy = fleet.tenancy
    restore(fleet.redis.client, "1")

    assert (tenancy.tenant("acme").tier, tenancy.tenant("acme").overrides) == ("pro", {"concurrency": 3})
    assert [(each.index, each.processed > 0) for each in tenancy.slots()] == [(1, True)]
    fleet.worker()
    assert result_of(fleet, "chained") == 3
    assert fleet.wait("start", id="interrupted")[0].checkpoint == "page 7"
    reasons = [tenancy.status(task_id).reason for task_id in ("paused", "scheduled", "held")]
    assert reasons == ["paused", "countdown", "rate-limit"]
    tenancy.resume("sleepy")
    tenancy.set_limit("slow", "10/s")
    assert [result_of(fleet, task_id) for task_id in ("paused", "held")] == [["sleepy", "free"], "held"]
    assert fleet.cli("tenancy", "finish-upgrade", "--yes").stdout == "The upgrade is finished.\n"
    assert fleet.redis.client.keys(f"{OLD}*") == [f"{OLD}meta".encode()]
    assert not tenancy.finish_upgrade()


@pytest.mark.cluster
def test_a_store_that_was_imported_into_a_cluster_opens_there(make_fleet, cleanup, tmp_path):
    """The previous release refused a cluster, so its keys can get into one only as a copy."""
    cluster = cleanup(RedisCluster(tmp_path, replicas=False))
    with redis.RedisCluster.from_url(cluster.url) as client:
        restore(client, "1-redis-backlog")
    fleet = make_fleet(**CONFIG, tenancy_redis_url=cluster.url)
    assert fleet.tenancy.tenant("acme").tier == "enterprise"
    cluster.move_slot(OLD)
    fleet.worker(size=1)
    fleet.open("go-on")
    assert fleet.wait("start", id="running")[0].checkpoint >= 2
    assert fleet.tenancy.finish_upgrade()
    assert [key for node in cluster.nodes for key in node.client.keys(f"{OLD}*")] == [f"{OLD}meta".encode()]
    assert result_of(fleet, "large") == LARGE
    fleet.tenancy.resume("pro-ordered")
    assert [each.label for each in fleet.wait("start", 60, tenant="pro-ordered")] == list(range(60))
    assert fleet.tenancy.status("too-much").reason == "rate-limit"


def test_a_redis_backlog_opens_whole(make_fleet):
    """The upgrade is finished first, so nothing here can come from format 1's keys."""
    fleet = make_fleet(**CONFIG)
    tenancy, store = fleet.tenancy, extension_of(fleet.app).store
    restore(fleet.redis.client, "1-redis-backlog")
    fleet.worker(size=1)
    fleet.open("go-on")
    assert fleet.wait("start", id="running")[0].checkpoint >= 2
    fleet.wait("end", id="has-slot")
    finish(fleet)

    # The dead worker's slot is free again, and its death is counted.
    assert result_of(fleet, "wants-slot") is None
    assert result_of(fleet, "large") == LARGE
    until(lambda: fleet.app.AsyncResult("owed").state == "REVOKED")
    states = {each: tenancy.status(each).state for each in ("done", "failed", "owed", "retried")}
    assert states == {"done": "COMPLETED", "failed": "FAILED", "owed": "CANCELLED", "retried": "SCHEDULED_FOR_RETRY"}
    reasons = {each: tenancy.status(each).reason for each in ("too-much", "postponed", "task-paused", "scheduled")}
    assert list(reasons.values()) == ["rate-limit", "retry-after", "paused", "countdown"]
    assert 3400 < tenancy.status("scheduled").countdown < 3600
    assert reports.events(store)["outcome", "failed", "pro", "celery"] == 1

    acme = tenancy.tenant("acme")
    assert (acme.tier, acme.overrides, acme.override_ttls["concurrency"] < 3600) == (
        "enterprise",
        {"concurrency": 3},
        True,
    )
    changed = {(each.name, bool(each.group), each.override) for each in tenancy.limits() if each.override}
    assert changed == {("tokens", True, "2/h"), ("task:echo", False, "5/h")}
    assert [(each.index, each.processed > 0, each.paused) for each in tenancy.slots()] == [(1, True, True)]
    assert not RateLimiter(fleet.redis.client, "3/h", name="logins").acquire("ann")
    with pytest.raises(Draining):
        fleet.work.apply_async(tenant="free-leaving")
    with pytest.raises(RateLimitError):
        fleet.work.apply_async(tenant="metered-1")
    assert fleet.status(fleet.work.apply_async(task_id="revoked-early")).state == "CANCELLED"
    assert RateLimiter(fleet.redis.client, "10/h", name="tokens").check("ann").remaining == 3
    fleet.app.control.revoke_by_stamped_headers({"batch": "b1"})
    assert tenancy.status("stamped").state == "CANCELLED"

    for tenant in ("pro-ordered", "free-ranked", "free-chord"):
        tenancy.resume(tenant)
    assert [each.label for each in fleet.wait("start", 60, tenant="pro-ordered")] == list(range(60))
    assert [each.label for each in fleet.wait("start", 4, tenant="free-ranked")] == ["None", "2", "5", "9"]
    assert result_of(fleet, "chord-body") == 13

    assert tenancy.status("expiring").state == "PENDING"
    clock.advance(store, 3700)
    assert fleet.wait("start", id="retried")[0].checkpoint == 0
    for task_id in ("scheduled", "postponed", "too-much"):
        fleet.wait("start", id=task_id)
    until(lambda: tenancy.status("expiring").state == "CANCELLED")


def test_a_broker_backlog_opens_whole_and_is_closed_after_a_silent_day(make_fleet):
    fleet = make_fleet(**CONFIG, tenancy_backlog="broker", tenancy_max_countdown=1)
    client, tenancy = fleet.redis.client, fleet.tenancy
    restore(client, "1-broker-backlog")
    fleet.worker()
    fleet.wait("end", 5)
    fleet.wait_status(fleet.app.AsyncResult("paused"), reason="paused")
    assert "format 1 is still open" in str(tenancy.doctor())

    clock.advance(extension_of(fleet.app).store, 86_401)
    until(lambda: client.hget("{tenancy}:2:meta", "format") == b"2")
    assert client.keys(f"{OLD}*") == [f"{OLD}meta".encode()]
    tenancy.resume("free-paused")
    fleet.wait("end", id="paused")
    # Each message found its own job, so none is left over, and the one that was cleared did not run.
    fleet.assert_tidy()
    assert sorted(map(str, fleet.labels())) == ["0", "1", "2", "3", "4", "paused"]


@pytest.mark.damages_store("gives it a format from the future")
def test_a_newer_format_stops_senders_and_workers(make_fleet):
    fleet = make_fleet(tenancy_lease=2)
    running = fleet.worker()
    fleet.work.delay().get(PATIENCE)
    fleet.redis.client.hset("{tenancy}:2:meta", "format", 3)
    starting = fleet.worker(wait=False)

    limiter = RateLimiter(fleet.redis.client, "1/s")
    for call in (fleet.work.delay, fleet.tenancy.queues, limiter.acquire):
        with pytest.raises(FormatError, match="has format 3, and this release knows only format 2"):
            call()
    for worker in (running, starting):
        assert worker.popen.wait(PATIENCE) != 0
        assert "has format 3" in worker.log()
