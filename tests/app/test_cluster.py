"""A store on Redis Cluster, beside another broker."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis.asyncio
from celery import Celery, group

from celery_tenancy import AsyncRateLimiter, RateLimiter, StoreUnavailable, Tenancy
from celery_tenancy.store import connection
from tests.app.test_deployments import assert_works
from tests.harness.processes import PATIENCE, free_port, until
from tests.harness.servers import RedisCluster

pytestmark = pytest.mark.cluster

TAG = "{tenancy}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = RedisCluster(tmp_path_factory.mktemp("cluster"), node_timeout=1.5)
    yield cluster
    cluster.kill()


@pytest.fixture(autouse=True)
def emptied(cluster):
    for node in cluster.nodes:
        if node.is_primary:
            node.client.flushall()


def tenancy_on(url, **config):
    return Tenancy(Celery(broker="redis://", tenancy_redis_url=url, set_as_current=False, **config))


def test_any_node_leads_to_the_store_and_prefixes_spread_over_the_nodes(cluster):
    tenancy_on(cluster.url).pause("acme")
    assert [tenancy_on(node.url).tenant("acme").paused for node in cluster.nodes] == [True] * 6
    assert tenancy_on(f"redis://127.0.0.1:{free_port()};{cluster.url}").tenant("acme").paused
    for name in "abc":
        tenancy_on(cluster.url, tenancy_key_prefix=name).pause("acme")
    assert [bool(node.client.keys("{?}*")) for node in cluster.nodes if node.is_primary] == [True] * 3


def test_every_task_runs_once_while_the_slot_moves_and_its_primary_is_replaced(cluster, make_fleet):
    fleet = make_fleet(tenancy_redis_url=cluster.owner(TAG).url, tenancy_tiers={"free": {"concurrency": 2}})
    assert_works(fleet)
    sent, enough = [], threading.Event()

    def send():
        while not enough.wait(0.01):
            fleet.work.apply_async([len(sent)], tenant=f"t{len(sent) % 5}", ignore_result=True)
            sent.append(len(sent))

    def goes_on():
        goal = len(sent) + 10
        until(lambda: sending.done() or len(fleet.history("end", task="work")) >= goal, "more tasks")

    with ThreadPoolExecutor(1) as threads:
        sending = threads.submit(send)
        try:
            goes_on()
            source = cluster.owner(TAG).client
            with cluster.migrating(TAG) as move:
                move(3)
                until(lambda: {"errorstat_ASK", "errorstat_TRYAGAIN"} & set(source.info("errorstats")), "a refusal")
            goes_on()
            until(lambda: cluster.owner(TAG).client.pubsub_channels(), "the worker to listen on the new node")
            cluster.fail_over(TAG)
            goes_on()
        finally:
            enough.set()
        sending.result()
    fleet.assert_tidy()
    assert sorted(fleet.labels(task="work")) == sent

    # The node that the settings name goes too, if the store has come back to it.
    lost = cluster.lose_primary(TAG)
    try:
        assert group(fleet.add.s(n) for n in range(3)).delay().get(PATIENCE) == [0, 1, 2]
        listening = fleet.listens.delay()
        fleet.wait("start", 2, task="listens")
        fleet.tenancy.cancel(listening.id)
        fleet.wait_status(listening, "CANCELLED")
    finally:
        cluster.revive(lost)


def test_a_store_outlives_the_one_node_that_it_was_given(cluster):
    tenancy = tenancy_on(cluster.owner(TAG).url)
    tenancy.pause("acme")
    cluster.owner(TAG).client.wait(1, 0)
    lost = cluster.lose_primary(TAG)
    try:
        assert tenancy.tenant("acme").paused
    finally:
        cluster.revive(lost)


def test_no_script_starts_on_a_half_moved_slot(cluster, monkeypatch):
    monkeypatch.setattr(connection, "REDIRECT_SECONDS", 0.05)
    tenancy = tenancy_on(cluster.url)
    tenancy.pause("acme")
    with cluster.migrating(TAG), pytest.raises(StoreUnavailable, match="is moving the store's slot"):
        tenancy.pause("beta")
    assert [tenancy.tenant(name).paused for name in ("acme", "beta")] == [True, False]


def test_the_limiters_take_cluster_clients(cluster):
    async def acquire():
        async with redis.asyncio.RedisCluster.from_url(cluster.url) as client:
            return await AsyncRateLimiter(client, "3/h", name="shared").acquire()

    with redis.RedisCluster.from_url(cluster.url) as client:
        limiter = RateLimiter(client, "3/h", name="shared")
        assert limiter.acquire().remaining == 2
        cluster.move_slot(TAG)
        assert limiter.acquire().remaining == 1
        assert asyncio.run(acquire()).remaining == 0
        assert not limiter.acquire()
