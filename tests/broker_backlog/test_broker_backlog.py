"""What is particular to tasks that wait in the broker."""

import os
import re
import signal
import socket
import time
from collections import Counter
from urllib.parse import urlsplit

import pytest
from billiard.exceptions import WorkerLostError
from celery import group, signals
from celery.exceptions import Reject

from celery_tenancy import TenancyError, TenantTask
from celery_tenancy.app.extension import extension_of
from celery_tenancy.broker_backlog import holding
from celery_tenancy.broker_backlog.messages import SideChannel
from celery_tenancy.model.scopes import Scope
from celery_tenancy.store import removal
from tests.conftest import TIERS, rabbit
from tests.harness.history import most_at_once
from tests.harness.internals import GIVING_BACK, START_SCRIPT, stores_text
from tests.harness.processes import PATIENCE, until
from tests.harness.proxy import LossyProxy
from tests.harness.servers import RabbitMQ, RedisServer
from tests.harness.simulation import skip_ahead

pytestmark = pytest.mark.parametrize("backlog", ["broker", rabbit("classic"), rabbit("quorum")], indirect=True)

RESOLVER = {"tenancy_tier_resolver": "tests.project:tier_from_name"}


def peek(fleet, tier):
    """Takes the next message of a tier's queue, and puts it back."""
    queue = extension_of(fleet.app).queues.declaration(f"{fleet.app.conf.task_default_queue}.{tier}")
    with fleet.app.connection() as connection:
        message = until(queue(connection.default_channel).get)
        message.requeue()
        return message


def test_the_message_waits_in_its_tiers_queue_and_not_in_redis(any_fleet):
    fleet = any_fleet(**RESOLVER)
    result = fleet.keyed.delay("pro-1", "the body")
    assert peek(fleet, "pro").headers["id"] == result.id
    assert stores_text(fleet.redis.client, result.id)
    assert not stores_text(fleet.redis.client, "the body")
    fleet.worker("-Q", fleet.app.conf.task_default_queue)
    assert result.get(20) == ["pro-1", "pro"]


@pytest.mark.parametrize(
    ("scheduling", "expected"),
    [("weighted-fair-queue", (10, 50, 200)), ("round-robin", (87, 87, 87)), ("strict-priority", (0, 0, 260))],
)
def test_workers_take_the_queues_by_weight(any_fleet, scheduling, expected):
    fleet = any_fleet(**RESOLVER, tenancy_scheduling=scheduling, task_ignore_result=True, tenancy_max_countdown=3)
    for tier in TIERS:
        group(fleet.work.s(seconds=0.01) for _ in range(320)).apply_async(tenant=f"{tier}-1")
    # A free slot never waits for a heavier queue's next message, so the supply must outlast a stall of the broker.
    fleet.worker("--prefetch-multiplier", 32, size=2, level="WARNING")
    counts = Counter(event.tier for event in fleet.wait("start", 290)[30:290])
    assert [counts[tier] for tier in TIERS] == pytest.approx(expected, rel=0.3, abs=10)


def test_the_lightest_queue_alone_gets_every_slot(any_fleet):
    fleet = any_fleet()
    fleet.worker(size=6)
    result = group(fleet.work.s(gate="go") for _ in range(12)).apply_async(tenant="acme")
    fleet.wait("start", 6)
    fleet.open("go")
    result.get(20)
    assert most_at_once(fleet.history()) == 6


def test_a_task_held_back_20_times_runs_once_and_its_message_does_not_grow(any_fleet):
    fleet = any_fleet(tenancy_tiers={"free": {"rate_limit": "1/h"}}, tenancy_max_countdown=0.5)
    fleet.keyed.delay("acme", "first")
    chain = fleet.keyed.s("acme", "held").set(priority=3, expires=600) | fleet.work.si("next")
    result, seen = chain.delay(), []
    for holds in (2, 20):
        worker = fleet.worker()
        fleet.wait("rate_limited", holds, timeout=60)
        worker.stop()
        seen.append(peek(fleet, "free"))
    for message in seen:
        assert (message.headers["id"], message.headers["retries"], message.properties["priority"]) == (
            result.parent.id,
            0,
            3,
        )
        assert message.headers["expires"]
    early, late = ({name for name in each.headers if not re.search("^x-|redelivered", name)} for each in seen)
    assert early == late
    assert seen[0].delivery_info["routing_key"] == seen[1].delivery_info["routing_key"]
    fleet.tenancy.override("acme", rate_limit=None)
    fleet.worker()
    assert result.get(20) == "next"
    assert fleet.labels(tenant="acme") == ["first", "held", "next"]


def test_a_wait_of_three_times_the_brokers_timeout_runs_once(any_fleet, backlog, cleanup, tmp_path):
    timeout = 4
    options = {"broker_transport_options": {"visibility_timeout": timeout, "unacked_restore_interval": 1}}
    if "broker_url" in backlog:
        options = {"broker_url": cleanup(RabbitMQ(tmp_path, consumer_timeout=timeout)).url}
    fleet = any_fleet(tenancy_tiers={"free": {"rate_limit": f"1/{3 * timeout}s"}}, **options)
    workers = fleet.workers(2)
    results = [fleet.keyed.delay("acme", number) for number in range(2)]
    results.append(fleet.work.apply_async([2], countdown=3 * timeout))
    for result in results:
        result.get(60)
    assert sorted(fleet.labels()) == [0, 1, 2]
    assert not any("PRECONDITION_FAILED" in worker.log() for worker in workers)


def test_countdowns_are_spread_by_place_in_line(any_fleet):
    fleet = any_fleet(tenancy_tiers={"free": {"rate_limit": "10/s"}}, tenancy_max_countdown=3)
    fleet.worker()
    group(fleet.keyed.s("acme") for _ in range(25)).delay().get(30)
    first_round = [event.at + event.countdown for event in fleet.history("rate_limited")][:15]
    assert max(first_round) - min(first_round) > 1
    assert len(fleet.history("rate_limited")) <= 25


def test_a_long_held_backlog_neither_fills_the_worker_nor_blocks_others(any_fleet):
    fleet = any_fleet(task_ignore_result=True, tenancy_max_countdown=3)
    fleet.tenancy.pause("sleepy")
    group(fleet.keyed.s("sleepy") for _ in range(holding.MOST_HELD + 600)).delay()
    fleet.worker(level="WARNING")
    until(lambda: fleet.tenancy.tenant("sleepy").held == holding.MOST_HELD + 600, timeout=60)
    fleet.keyed.delay("awake")
    assert fleet.wait("start", timeout=60)[0].tenant == "awake"
    if "amqp" not in fleet.config["broker_url"]:
        assert fleet.redis.client.hlen("unacked") < holding.MOST_HELD + 300


def die_after_republish(project):
    publish = SideChannel.publish
    SideChannel.publish = lambda *args: (publish(*args), os.kill(os.getpid(), signal.SIGKILL))


def test_a_worker_killed_between_the_publish_and_the_ack_loses_and_repeats_nothing(any_fleet):
    fleet = any_fleet(tenancy_tiers={"free": {"rate_limit": "1/s"}}, broker_transport_options={"visibility_timeout": 2})
    fleet.keyed.delay("acme", "first")
    result = fleet.keyed.delay("acme", "held")
    doomed = fleet.worker(wait=False, pool="solo", extend=f"{__name__}:die_after_republish")
    assert doomed.popen.wait(60) == -signal.SIGKILL
    time.sleep(2)  # Redis gives a dead worker's messages back only after the visibility timeout
    fleet.worker()
    result.get(30)
    fleet.work.apply_async(["last"], countdown=2.5).get(30)
    assert fleet.labels() == ["first", "held", "last"]


@pytest.mark.parametrize("pool", ["prefork", "threads"])
@pytest.mark.parametrize("lost_replies", [2, 1000])
def test_a_task_aborted_by_shutdown_goes_back_though_redis_fails(any_fleet, redis_server, cleanup, pool, lost_replies):
    fleet, proxy = any_fleet(), cleanup(LossyProxy(redis_server))
    worker = fleet.worker(pool=pool, size=2, tenancy_redis_url=proxy.url)
    result = fleet.listens.delay(gate="go")
    fleet.wait("start")
    proxy.lose_next(GIVING_BACK, lost_replies)
    assert worker.stop() == 0
    assert proxy.lost >= 2
    fleet.open("go")
    fleet.worker()
    result.get(30)
    assert len(fleet.history("start")) == 2


def test_a_task_aborted_by_shutdown_goes_back_though_redis_never_hears(any_fleet, cleanup, tmp_path):
    store = cleanup(RedisServer(tmp_path))
    fleet = any_fleet(tenancy_redis_url=store.url, tenancy_lease=1)
    worker = fleet.worker(size=2)
    result = fleet.listens.delay(gate="go")
    fleet.wait("start")
    store.client.save()
    store.crash()
    assert worker.stop() == 0
    store.start()
    fleet.open("go")
    fleet.worker()
    result.get(30)
    assert len(fleet.history("start")) == 2


def test_a_ticket_whose_replies_were_all_lost_is_given_back(any_fleet, redis_server, cleanup):
    fleet, proxy = any_fleet(tenancy_max_countdown=0.5), cleanup(LossyProxy(redis_server))
    fleet.worker(tenancy_redis_url=proxy.url, extend=f"{__name__}:note_publishes")
    fleet.keyed.delay("acme", "warm").get(PATIENCE)
    proxy.loses = lambda request: START_SCRIPT.digest in request and b"the-task" in request
    result = fleet.keyed.apply_async(["acme", "unheard"], task_id="the-task")
    fleet.wait("published again")
    proxy.loses = lambda request: False
    result.get(PATIENCE)
    fleet.wait_status(result, "COMPLETED")
    assert fleet.labels() == ["warm", "unheard"]
    fleet.assert_tidy()


def note_publishes(project):
    publish = SideChannel.publish
    SideChannel.publish = lambda *args: (publish(*args), project.note("published again"))


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_task_aborted_by_shutdown_runs_again_though_the_broker_is_away(any_fleet, cleanup, pool):
    fleet = any_fleet()
    broker = urlsplit(fleet.config["broker_url"])
    proxy = cleanup(LossyProxy(broker))
    through_proxy = broker.geturl().replace(str(broker.port), str(proxy.port))
    worker = fleet.worker(pool=pool, size=2, broker_url=through_proxy, tenancy_redis_url=fleet.redis.url)
    result = fleet.listens.delay("checkpoints", gate="go")
    fleet.wait("page", 2)
    # By its end, the first task has been acknowledged.
    fleet.work.delay().get(PATIENCE)
    proxy.refuse()
    worker.stop(PATIENCE)
    fleet.open("go")
    fleet.worker()
    result.get(PATIENCE)
    assert [bool(event.checkpoint) for event in fleet.history("start", task="listens")] == [False, True]


def add_rejecting(project):
    @project.task(name="rejects", base=TenantTask, bind=True)
    def rejects(self):
        if not self.request.delivery_info["redelivered"]:
            raise Reject(requeue=True)
        return self.request.headers


def test_a_task_that_is_sent_back_knows_that_it_is_redelivered(any_fleet):
    fleet = any_fleet(extend=f"{__name__}:add_rejecting")
    fleet.worker()
    assert "tenancy_redelivered" not in fleet.rejects.apply_async(tenant="acme").get(PATIENCE)


@pytest.mark.patch("event_dispatcher.connection.drain_events", case="classic")
def test_gevent_goes_on_while_the_broker_confirms_events(any_fleet):
    fleet = any_fleet(broker_transport_options={"confirm_publish": True}, task_ignore_result=True)
    group(fleet.work.s(number) for number in range(100)).delay()
    fleet.worker("-E", pool="gevent", size=10)
    fleet.wait("end", 100)
    assert sorted(fleet.labels()) == list(range(100))


def test_after_a_death_acks_late_decides(any_fleet):
    fleet = any_fleet(task_acks_late=True, task_reject_on_worker_lost=True, tenancy_tiers={"free": {"concurrency": 1}})
    fleet.worker(pool="prefork", size=2)
    assert fleet.scripted.apply_async(["die"], {"label": "again"}, tenant="acme").get(40) == "again"
    assert [event.checkpoint for event in fleet.history("start")] == [None, "before death"]
    fleet.assert_tidy()


@pytest.mark.parametrize(("before", "after"), [("broker", "redis"), ("redis", "broker")])
def test_switching_the_backlog_strands_nothing(any_fleet, before, after):
    fleet = any_fleet(**RESOLVER, tenancy_backlog=before)
    results = [fleet.keyed.apply_async([f"{tier}-1"], countdown=delay) for tier in TIERS for delay in (None, 1)]
    fleet.worker(tenancy_backlog=after)
    assert [result.get(20)[1] for result in results] == [tier for tier in TIERS for _ in range(2)]
    fleet.assert_tidy()


def test_the_job_of_a_message_that_the_broker_lost_is_forgotten(any_fleet):
    fleet = any_fleet()
    extension, queue = extension_of(fleet.app), fleet.app.conf.task_default_queue
    result = fleet.keyed.delay("acme")
    assert removal.evict(extension.store, Scope(queue=queue), "forget")[0] == 0
    skip_ahead(extension.store, 600)
    assert removal.evict(extension.store, Scope(queue=queue), "forget")[0] == 1
    assert fleet.tenancy.tenants() == []
    fleet.worker()
    assert result.get(20) == ["acme", "free"]


def test_what_cannot_work_says_so(any_fleet):
    fleet = any_fleet(other={"max_deliveries": 5})
    worker = fleet.worker(wait=False)
    assert worker.popen.wait(60) != 0
    assert "other: max_deliveries needs the Redis backlog" in worker.log()
    with pytest.raises(TenancyError, match="already wait in the broker"):
        fleet.tenancy.release()


def test_a_sender_that_reconnects_declares_its_queue_again(any_fleet, backlog):
    if "broker_url" not in backlog:
        pytest.skip("Redis needs no queue declared.")
    fleet = any_fleet()
    with fleet.app.producer_or_acquire() as producer:
        fleet.keyed.apply_async(["acme"], producer=producer)
        producer.channel.queue_delete(f"{fleet.app.conf.task_default_queue}.free")
        producer.connection.connection.sock.shutdown(socket.SHUT_RDWR)
        result = fleet.keyed.apply_async(["acme"], producer=producer)
    assert peek(fleet, "free").headers["id"] == result.id


def test_a_task_with_one_delivery_does_not_start_again_though_its_message_comes_back(any_fleet):
    # The solo pool acknowledges a message only after its task.
    fleet = any_fleet(other={"max_deliveries": 1}, tenancy_lease=1, broker_transport_options={"visibility_timeout": 1})
    result = fleet.other.delay("once", gate="never")
    worker = fleet.worker(pool="solo")
    fleet.wait("start")
    worker.kill()
    fleet.worker()
    with pytest.raises(WorkerLostError):
        result.get(PATIENCE)
    assert fleet.work.delay("next").get(PATIENCE) == "next"
    assert fleet.labels("start") == ["once", "next"]
    assert fleet.tenancy.status(result.id).state == "FAILED"


def break_connection(project):
    def on_received(sender, **_):
        signals.task_received.disconnect(on_received)
        connection = sender.connection.connection
        connection.sock.shutdown(socket.SHUT_RDWR)
        with pytest.raises(BrokenPipeError):
            connection.send_heartbeat()

    signals.task_received.connect(on_received, weak=False)


@pytest.mark.patch("connection.transport.drain_events", case="classic")
def test_gevent_consumes_again_after_a_write_found_the_connection_broken(any_fleet, backlog):
    if "broker_url" not in backlog:
        pytest.skip("Only AMQP's client reconnects unasked.")
    fleet = any_fleet()
    fleet.worker(pool="gevent", extend=f"{__name__}:break_connection")
    assert fleet.plain.delay("first").get(PATIENCE) == "first"
    assert fleet.work.delay("second").get(PATIENCE) == "second"
