"""Celery stays Celery, on either backlog."""

import datetime
import decimal
import os
import signal
import time
from pathlib import Path

import pytest
from billiard.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded
from celery import chain, chord, group, signals
from celery.exceptions import MaxRetriesExceededError, TaskRevokedError

from celery_tenancy import tenant_context
from tests.harness.processes import PATIENCE


def test_each_pool_runs_tasks_and_stores_results(any_fleet, pool):
    fleet = any_fleet()
    early = fleet.keyed.delay("acme")
    fleet.worker(pool=pool)
    assert early.get(20) == ["acme", "free"]
    assert group(fleet.add.s(number, 1) for number in range(30)).delay().get(20) == list(range(1, 31))
    assert fleet.plain.delay("ordinary").get(20) == "ordinary"
    with pytest.raises(KeyError):
        fleet.scripted.delay("fail").get(20)
    fleet.assert_tidy()


def test_canvases(any_fleet):
    fleet = any_fleet()
    fleet.worker()
    add = fleet.add
    assert (add.s(1, 2) | fleet.plain_add.s(3) | add.s(4)).delay().get(20) == 10
    assert chord([add.s(1, 1), fleet.plain_add.s(2, 2), add.s(3) | add.s(3)], add.s()).delay().get(20) == 12
    assert (add.s(5) | group(add.s(1) | add.s(2), add.s(3))).delay().get(20) == [8, 8]
    assert (fleet.replaces.s(1) | add.s(10)).delay().get(20) == 12
    add.apply_async((1, 1), link=fleet.work.s())
    assert fleet.wait("start", task="work")[0].label == 2
    failing = fleet.scripted.apply_async(["fail"], link_error=fleet.errback.s())
    assert fleet.wait("errback")[0].id == failing.id
    fleet.assert_tidy()


def test_a_limited_chord_inside_a_chain_keeps_its_order_and_tenant(any_fleet):
    fleet = any_fleet(tenancy_tiers={"free": {"rate_limit": "10/s"}})
    fleet.workers(2)
    with tenant_context("acme"):
        result = chain(fleet.add.s(0), group(fleet.add.s(n) for n in range(20)), fleet.echo.s(), fleet.echo.s())()
    assert result.get(30) == list(range(20))
    assert len(fleet.history("start", task="echo")) == 2
    assert {event.tenant for event in fleet.history("start")} == {"acme"}


def test_retries_keep_the_tenant_and_the_checkpoint(any_fleet):
    fleet = any_fleet()
    fleet.worker()
    result = fleet.scripted.apply_async(["retry", "retry"], {"label": "done"}, tenant="acme")
    assert result.get(20) == "done"
    seen = [(event.retries, event.tenant, event.checkpoint) for event in fleet.history("start")]
    assert seen == [(0, "acme", None), (1, "acme", 0), (2, "acme", 1)]
    fleet.wait_status(result, "COMPLETED")
    fleet.assert_tidy()


def test_max_retries_of_one_call_does_not_leak_into_the_next(any_fleet):
    fleet = any_fleet()
    fleet.worker(size=1)
    with pytest.raises(MaxRetriesExceededError):
        fleet.scripted.apply_async(["retry"] * 3, max_retries=1).get(20)
    assert fleet.autoretrying.apply_async(["fail"] * 4, {"label": "done"}, max_retries=4).get(20) == "done"
    with pytest.raises(KeyError):
        fleet.autoretrying.delay("fail", "fail").get(20)


def test_countdown_eta_and_expires(any_fleet):
    fleet = any_fleet()
    expired = fleet.work.apply_async(["expired"], countdown=0.5, expires=0.2, tenant="acme")
    fleet.worker()
    sent = time.time()
    fleet.work.apply_async(["countdown"], countdown=0.6, tenant="acme")
    fleet.work.apply_async(["eta"], eta=datetime.datetime.fromtimestamp(sent + 0.3, datetime.timezone.utc))
    starts = fleet.wait("start", 2)
    assert {event.label: event.at >= sent + {"eta": 0.29, "countdown": 0.59}[event.label] for event in starts} == {
        "eta": True,
        "countdown": True,
    }
    if not (fleet.in_broker and "amqp" in fleet.config["broker_url"]):  # RabbitMQ drops it silently, as for Celery
        with pytest.raises(TaskRevokedError):
            expired.get(20)
        assert fleet.wait("task_revoked")[0].expired


def test_time_limits_free_the_slot_and_are_not_deaths(any_fleet):
    fleet = any_fleet(tenancy_tiers={"free": {"concurrency": 1}})
    fleet.worker(pool="prefork", size=2)
    soft = fleet.work.apply_async(["soft", 30], soft_time_limit=0.2, tenant="acme")
    hard = fleet.work.apply_async(["hard", 30], time_limit=0.3, tenant="acme")
    assert fleet.work.apply_async(["next"], tenant="acme").get(20) == "next"
    with pytest.raises(SoftTimeLimitExceeded):
        soft.get(20)
    with pytest.raises(TimeLimitExceeded):
        hard.get(20)
    fleet.wait_status(hard, "FAILED")
    assert sorted(fleet.labels()) == ["hard", "next", "soft"]


@pytest.mark.parametrize("options", [{"serializer": "pickle"}, {"compression": "zlib"}, {"serializer": "msgpack"}])
def test_serializers_and_compression(any_fleet, options):
    accepted = ["json", "pickle", "msgpack"]
    fleet = any_fleet(accept_content=accepted, result_serializer="pickle", result_accept_content=accepted)
    fleet.worker(pool="prefork", size=1)
    value = {"bytes": b"\x00\xff", "text": "žluťoučký 🐎"}
    if options.get("serializer") != "msgpack":
        value["money"] = decimal.Decimal("1.10")
    assert fleet.echo.apply_async([value], tenant="acme", **options).get(20) == value


def test_a_message_that_is_not_accepted_fails_and_blocks_nothing(make_fleet):
    fleet = make_fleet()
    refused = fleet.work.apply_async(["pickled"], serializer="pickle", tenant="acme")
    following = fleet.work.apply_async(["next"], tenant="acme")
    worker = fleet.worker()
    assert following.get(20) == "next"
    assert "Refusing to deserialize" in str(refused.get(20, propagate=False))
    assert "Can't decode message body" in worker.log()
    fleet.assert_tidy()


def test_the_rpc_backend(any_fleet):
    fleet = any_fleet(result_backend="rpc://")
    fleet.worker()
    assert fleet.add.apply_async((2, 3), tenant="acme").get(20) == 5


def test_custom_headers_and_the_request(any_fleet):
    fleet = any_fleet()
    fleet.worker()
    when = datetime.datetime(2030, 1, 2, 3, 4, 5)
    seen = fleet.describe.apply_async(headers={"trace": "abc", "when": when}, tenant="acme", countdown=0.01).get(20)
    assert seen["headers"]["trace"] == "abc"
    assert seen["headers"]["when"].replace(tzinfo=None) == when
    assert "tenancy_job" not in seen["headers"]
    assert seen["delivery_info"]["routing_key"] == fleet.app.conf.task_default_queue
    assert seen["eta"]


def test_events_and_inspect(any_fleet):
    fleet = any_fleet(task_send_sent_event=True)
    # On the threads pool, Celery 5.6 loses an event that is made while it sends the others.
    worker = fleet.worker("-E", pool="prefork", size=1)
    seen = []
    with fleet.app.connection() as connection:
        receiver = fleet.app.events.Receiver(connection, handlers={"*": seen.append})
        events = receiver.itercapture(timeout=20, wakeup=True)
        next(events)
        result = fleet.work.apply_async(["seen"], {"gate": "go"}, tenant="acme")
        fleet.wait("start")
        assert fleet.wait_active(worker) == [result.id]
        fleet.open("go")
        while not any(event["type"] == "task-succeeded" for event in seen):
            next(events)
    types = {event["type"] for event in seen if event.get("uuid") == result.id}
    assert types == {"task-sent", "task-received", "task-started", "task-succeeded"}


def test_protocol_1(any_fleet):
    fleet = any_fleet(task_protocol=1)
    fleet.worker()
    assert fleet.keyed.delay("acme").get(20) == ["acme", "free"]


def test_a_base_class_with_a_call_of_its_own(make_fleet):
    fleet = make_fleet()
    fleet.worker()
    result = fleet.flask_style.apply_async([["retry-after", 0.01], "retry"], {"label": "done"}, tenant="acme")
    assert result.get(20) == "done"
    assert [event.checkpoint for event in fleet.history("start")] == [None, None, 0]
    fleet.assert_tidy()


def test_a_send_on_another_brokers_connection_goes_there(make_fleet):
    fleet = make_fleet()
    with fleet.app.connection(fleet.redis.url.replace("/0", "/1")) as elsewhere:
        fleet.work.apply_async(connection=elsewhere, tenant="acme")
        group(fleet.work.s(), fleet.plain.s()).apply_async(connection=elsewhere)
        assert elsewhere.default_channel.client.llen("celery") == 3
    assert not fleet.redis.client.keys("*tenancy*")


@pytest.mark.parametrize(
    "args",
    [(), (1,), ("é b", None, True, -5), ("it's",), ('"\\\n',), ("x" * 2000,), ([1.5],)],
    ids=lambda args: repr(args)[:20],
)
def test_arguments_are_shown_as_celery_shows_them(make_fleet, args):
    fleet, shown = make_fleet(), []

    def note(headers, **_):
        shown.append((headers["argsrepr"], headers["kwargsrepr"]))

    signals.before_task_publish.connect(note)
    fleet.add.delay(*args)
    fleet.plain_add.delay(*args)
    signals.before_task_publish.disconnect(note)
    assert shown[0] == shown[1]


def add_dying_after_success(project):
    def die(task_id, task, **_):
        if task.name == "work" and not project.is_open(task_id):
            Path(project.config["folder"], task_id).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    if "FLEET_CONFIG" in os.environ:
        signals.task_postrun.connect(die, weak=False)


@pytest.mark.patch("celery.app.trace.build_tracer", "celery.worker.consumer.consumer.build_tracer")
def test_a_success_is_not_repeated_under_worker_deduplicate_successful_tasks(make_fleet):
    fleet = make_fleet(
        extend=f"{__name__}:add_dying_after_success", worker_deduplicate_successful_tasks=True, tenancy_lease=1
    )
    with_child = fleet.worker(pool="prefork", size=1)
    fleet.wait_status(fleet.work.delay("child"), "COMPLETED")
    with_child.stop()
    doomed = fleet.worker()
    result = fleet.work.delay("worker")
    doomed.popen.wait(PATIENCE)
    fleet.worker()
    fleet.wait_status(result, "COMPLETED")
    assert fleet.labels() == ["child", "worker"]
