"""Deaths, outages and lost replies."""

import itertools
import signal

import pytest
from billiard.exceptions import WorkerLostError
from celery import chord, group
from kombu.exceptions import OperationalError

from tests.harness.history import most_admitted, most_at_once
from tests.harness.internals import CLAIM_SCRIPT, SEND_SCRIPT, START_SCRIPT
from tests.harness.processes import until
from tests.harness.proxy import LossyProxy
from tests.harness.servers import RedisServer, replicated

CAP_1 = {"free": {"concurrency": 1}}


def test_a_task_whose_child_dies_runs_again_with_its_checkpoint(make_fleet):
    fleet = make_fleet(tenancy_tiers=CAP_1)
    fleet.worker(pool="prefork", size=2)
    result = fleet.scripted.apply_async(["die", "die"], {"label": "done"}, tenant="acme")
    following = fleet.work.apply_async(["next"], tenant="acme")
    assert (result.get(40), following.get(20)) == ("done", "next")
    seen = [(event.retries, event.checkpoint) for event in fleet.history("start", id=result.id)]
    assert seen == [(0, None), (0, "before death"), (0, "before death")]
    fleet.assert_tidy()


def test_after_max_deliveries_it_fails_with_worker_lost(make_fleet):
    fleet = make_fleet()
    fleet.worker(pool="prefork", size=2)
    result = fleet.scripted.apply_async(["die"] * 5, link_error=fleet.errback.s())
    with pytest.raises(WorkerLostError, match="3 deliveries"):
        result.get(40)
    assert fleet.wait("errback")[0].error == "WorkerLostError"
    assert (len(fleet.history("start")), fleet.status(result).state) == (3, "FAILED")
    fleet.assert_tidy()


def test_a_killed_workers_tasks_and_slots_come_back_with_no_new_send(make_fleet):
    fleet = make_fleet(tenancy_tiers=CAP_1, tenancy_lease=1, other={"max_deliveries": 1})
    doomed = fleet.worker(pool="prefork", size=2)
    again = fleet.work.apply_async(["again"], {"gate": "go"}, tenant="a")
    once = fleet.other.apply_async(["once"], {"gate": "go"}, tenant="b")
    following = [fleet.work.apply_async(["next"], tenant=tenant) for tenant in "ab"]
    fleet.wait("start", 2)
    fleet.worker()
    children = doomed.children()
    doomed.signal(signal.SIGKILL)
    until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), "the children")
    fleet.open("go")
    assert [result.get(20) for result in (again, *following)] == ["again", "next", "next"]
    with pytest.raises(WorkerLostError):
        once.get(20)
    assert fleet.labels(tenant="a") == ["again", "again", "next"]
    fleet.assert_tidy()


def test_a_cpu_bound_task_keeps_its_lease(make_fleet, pool):
    fleet = make_fleet(tenancy_lease=1)
    fleet.worker(pool=pool, size=1)
    result = fleet.listens.delay("stubborn-spin", gate="go")
    fleet.wait("start")
    fleet.worker()
    fleet.work.apply_async(countdown=3).get(20)
    fleet.open("go")
    assert result.get(20) is None
    assert len(fleet.history("start", task="listens")) == 1


def test_a_thawed_worker_hears_lease_lost_and_cannot_settle_its_successors_task(make_fleet):
    fleet = make_fleet(tenancy_lease=1)
    frozen = fleet.worker(pool="prefork", size=1)
    result = fleet.listens.delay(gate="go")
    fleet.wait("start")
    successor = fleet.worker(size=1)
    frozen.signal(signal.SIGSTOP, family=True)
    assert fleet.wait("start", 2)[1].host == successor.hostname
    frozen.signal(signal.SIGCONT, family=True)
    assert fleet.wait("task_aborted")[0].reason == "lease-lost"
    assert fleet.work.delay("on the thawed one").get(20)
    assert fleet.status(result).state == "RUNNING"
    fleet.open("go")
    assert result.get(20) is None
    assert len(fleet.history("start", task="listens")) == 2


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
@pytest.mark.patch("kombu.utils.functional.sleep", case="gevent")
def test_redis_restarts_after_longer_than_a_lease(make_fleet, cleanup, tmp_path, pool):
    server = cleanup(RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always"))
    fleet = make_fleet(server, tenancy_lease=2)
    workers = fleet.workers(2, pool=pool)
    members = [fleet.work.si("a", gate="away") | fleet.work.si("link"), fleet.scripted.si(["gate", "away", "retry"])]
    joined = chord(members, fleet.work.si("callback")).delay()
    long = fleet.listens.delay("checkpoints", gate="back")
    fleet.wait("start", 3)
    server.crash()
    with pytest.raises(OperationalError):
        fleet.work.apply_async(ignore_result=True)
    fleet.open("away")
    fleet.wait("page", len(fleet.history("page")) + 250)
    server.start()
    fleet.wait("end", label="callback", timeout=60)
    fleet.open("back")
    until(lambda: (joined.state, long.state) == ("SUCCESS", "SUCCESS"))
    assert sorted(fleet.labels(task="work")) == ["a", "callback", "link"]
    assert [event.retries for event in fleet.history("start", task="scripted")] == [0, 1]
    assert len(fleet.history("start", task="listens")) == 1
    assert all(worker.alive for worker in workers)
    fleet.assert_tidy()


@pytest.mark.parametrize("backlog_name", ["redis", "broker"])
def test_a_lost_reply_neither_loses_repeats_nor_charges_twice(make_fleet, cleanup, redis_server, backlog_name):
    proxy = cleanup(LossyProxy(redis_server))
    tiers = {"free": {"rate_limit": "20/h", "enqueue_limit": "20/h", "concurrency": 2}}
    fleet = make_fleet(tenancy_redis_url=proxy.url, tenancy_tiers=tiers, tenancy_backlog=backlog_name)
    results = []
    for number in range(20):
        proxy.lose_next(SEND_SCRIPT.digest)
        results.append(fleet.work.apply_async([number], {"gate": "go"}, tenant="acme"))
    digests, calls = (CLAIM_SCRIPT.digest, START_SCRIPT.digest), iter(range(10**9))
    proxy.loses = lambda request: any(digest in request for digest in digests) and next(calls) % 2 == 0
    fleet.worker()
    assert len(fleet.settled(running=2)) == 2
    fleet.open("go")
    assert [result.get(60) for result in results] == list(range(20))
    assert sorted(fleet.labels()) == list(range(20))
    assert most_at_once(fleet.history()) == 2
    assert proxy.lost > 25
    fleet.assert_tidy()


def test_a_claim_that_is_always_due_does_not_starve_the_broker_backlog(make_fleet, cleanup, redis_server):
    proxy, claims = cleanup(LossyProxy(redis_server)), itertools.count()
    # The answer to each resent claim asks for another at once.
    proxy.loses = lambda request: CLAIM_SCRIPT.digest in request and next(claims) % 2 == 0
    redis_server.client.script_load(CLAIM_SCRIPT.source)
    fleet = make_fleet(tenancy_redis_url=proxy.url, tenancy_backlog="broker")
    fleet.worker()
    until(lambda: proxy.lost > 5)
    assert fleet.work.delay("ran").get(20) == "ran"


@pytest.mark.parametrize(("fault", "query"), [("lost reply", ""), ("lost reply", "?decode_responses=1"), ("full", "")])
def test_faults_of_the_result_backend_neither_fail_nor_hang_a_chord(make_fleet, cleanup, tmp_path, fault, query):
    results = cleanup(RedisServer(tmp_path))
    proxy, calls = cleanup(LossyProxy(results)), itertools.count()

    def lose_each_reply_once(request):
        return b".j\r\n" in request and next(calls) % 2 == 0

    def fill_at_the_join(request):
        if b"\r\nZRANGE\r\n" in request and not next(calls):
            results.client.config_set("maxmemory", 1)

    proxy.loses = fill_at_the_join if fault == "full" else lose_each_reply_once
    fleet = make_fleet(result_backend=proxy.url + query)
    chord([fleet.add.s(1), fleet.add.s(2)], fleet.work.s()).delay()
    fleet.worker(size=1)
    # Redis 7 refuses a transaction when it is full, even one that only reads. Redis 8 lets the join through.
    until(lambda: fleet.labels(task="work") or "errorstat_OOM" in results.client.info("errorstats"), "the join")
    results.client.config_set("maxmemory", 0)
    fleet.wait("end", task="work")
    fleet.assert_tidy()
    assert fleet.labels(task="work") == [[1, 2]]


def test_work_goes_on_when_the_script_cache_is_emptied(make_fleet):
    fleet = make_fleet()
    fleet.worker()
    for number in range(3):
        fleet.redis.client.script_flush()
        assert fleet.work.delay(number).get(20) == number


def test_work_resumes_after_a_sentinel_failover(make_fleet, cleanup, tmp_path):
    primary, replica, sentinel = map(cleanup, replicated(tmp_path))
    fleet = make_fleet(
        primary,
        broker_url=f"sentinel://127.0.0.1:{sentinel.port}/0",
        broker_transport_options={"master_name": sentinel.SERVICE},
        result_backend=None,
        tenancy_tiers={"free": {"rate_limit": "20/s"}},
    )
    worker = fleet.worker()
    group(fleet.work.s(number) for number in range(60)).apply_async(tenant="acme")
    fleet.wait("end", 5)
    fleet.redis = sentinel.fail_over([primary, replica])
    fleet.work.apply_async([60], tenant="acme")
    fleet.wait("end", 61, timeout=60)
    fleet.assert_tidy()
    assert sorted(fleet.labels()) == list(range(61))
    assert most_admitted(fleet.history("start"), 1) <= 20
    assert worker.alive


def test_a_full_redis_refuses_sends_and_lets_accepted_work_finish(make_fleet, pool):
    fleet = make_fleet(task_ignore_result=True)
    fleet.worker(pool=pool, size=1)
    fleet.work.delay(gate="full")
    (fleet.scripted.si(["retry", 2]) | fleet.work.si("link")).delay()
    fleet.wait("start")
    fleet.redis.client.config_set("maxmemory", 1)
    with pytest.raises(OperationalError, match="is full"):
        fleet.work.delay("refused")
    fleet.open("full")
    fleet.wait("end", label="link")
    fleet.assert_tidy()
    assert "refused" not in fleet.labels()


def test_a_worker_that_has_to_connect_to_a_full_redis_waits_for_room(make_fleet):
    fleet = make_fleet(task_ignore_result=True)
    fleet.work.delay("accepted")
    fleet.redis.client.config_set("maxmemory", 1)
    worker = fleet.worker(wait=False)
    worker.wait_for_log("maxmemory")
    fleet.redis.client.config_set("maxmemory", 0)
    fleet.wait("end", label="accepted")
