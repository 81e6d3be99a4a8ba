"""What is checked at a send, and what Celery's signals and the tracers on them hear of it."""

import datetime

import pytest
from celery import chord, group, signals
from kombu.exceptions import EncodeError
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from celery_tenancy import (
    BacklogFull,
    Draining,
    EnqueueRefused,
    InvalidTask,
    InvalidTenant,
    RateLimitError,
    StoreUnavailable,
)
from celery_tenancy.app.extension import extension_of
from celery_tenancy.sending import batches
from tests.harness.processes import PATIENCE

ROOM_FOR_TWO = {"free": {"max_backlog": 2}}


@pytest.fixture
def connect():
    connected = []

    def connect(signal, receiver):
        signal.connect(receiver, weak=False)
        connected.append((signal, receiver))

    yield connect
    for signal, receiver in connected:
        signal.disconnect(receiver)


@pytest.fixture
def heard(connect):
    names = []
    for each in (signals.before_task_publish, signals.after_task_publish):
        connect(each, lambda signal, **_: names.append(signal.name.partition("_")[0]))
    return names


def waiting(fleet, tenant="acme"):
    return fleet.tenancy.tenant(tenant).waiting


@pytest.mark.patch("AMQP._create_task_sender")
def test_a_refused_send_leaves_no_span_open(any_fleet):
    class Spans(SpanProcessor):
        started = ended = 0

        def on_start(self, span, parent_context=None):
            self.started += 1

        def on_end(self, span):
            self.ended += 1

    fleet, provider, spans = any_fleet(tenancy_tiers={"free": {"enqueue_limit": "3/h"}}), TracerProvider(), Spans()
    provider.add_span_processor(spans)
    CeleryInstrumentor().instrument(tracer_provider=provider)
    try:
        fleet.keyed.delay("acme")
        group(fleet.keyed.s("acme"), fleet.keyed.s("acme")).delay()
        for _ in range(200):
            with pytest.raises(RateLimitError):
                fleet.keyed.delay("acme")
    finally:
        CeleryInstrumentor().uninstrument()
    assert (spans.started, spans.ended, waiting(fleet)) == (3, 3, 3)


def test_no_member_of_a_refused_canvas_is_announced(any_fleet, heard):
    fleet = any_fleet(tenancy_tiers=ROOM_FOR_TWO)
    members = [fleet.plain.s(), *(fleet.keyed.s("acme") for _ in range(3))]
    for canvas in (group(members), chord(members, fleet.plain.s())):
        with pytest.raises(BacklogFull):
            canvas.delay()
    assert heard == []
    group(members[:3]).delay()
    assert (heard, waiting(fleet)) == (["before", "after"] * 3, 2)


def test_a_canvas_that_redis_has_no_room_for_is_refused_whoever_listens(make_fleet, heard):
    fleet = make_fleet()
    fleet.redis.client.config_set("maxmemory", "8mb")
    with pytest.raises(StoreUnavailable, match="is full"):
        group(fleet.keyed.s("acme", "x" * 50_000) for _ in range(200)).delay()
    assert fleet.tenancy.tenants() == []


@pytest.mark.parametrize("streams", [False, True])
def test_however_slowly_a_canvas_is_made_it_does_not_overfill_redis(make_fleet, monkeypatch, streams):
    monkeypatch.setattr(batches, "SLOW_GENERATOR", 0)
    fleet = make_fleet()
    fleet.redis.client.config_set("maxmemory", "8mb")
    members = [fleet.keyed.s("acme", "x" * 300_000) for _ in range(40)]
    with pytest.raises(StoreUnavailable, match="is full"):
        (group(iter(members)) if streams else chord(members, fleet.work.s())).delay()
    assert bool(fleet.tenancy.tenants()) == streams
    fleet.redis.client.config_set("maxmemory", 0)


def test_a_refused_send_leaves_no_subscription_to_its_result(make_fleet):
    fleet = make_fleet()
    fleet.tenancy.drain("acme")
    with pytest.raises(Draining):
        fleet.keyed.delay("acme")
    assert not fleet.app.backend.result_consumer.subscribed_to


@pytest.mark.parametrize("protocol", [1, 2])
def test_a_tenant_that_a_signal_names_is_held_to_its_terms(any_fleet, connect, protocol):
    fleet = any_fleet(tenancy_tiers=ROOM_FOR_TWO, task_protocol=protocol)
    connect(signals.before_task_publish, lambda headers, **_: headers.update(tenant="acme"))
    fleet.tenancy.pause("acme")
    held = [fleet.work.delay("held"), *group([fleet.work.s("held")]).delay()]
    for refused in (fleet.work.s(), group([fleet.work.s()])):
        with pytest.raises(BacklogFull):
            refused.delay()
    fleet.keyed.delay("beta", "its key decides")
    fleet.worker()
    assert fleet.wait("end")[0].tenant == "beta"
    for result in held:
        fleet.wait_status(result, "PENDING", "paused")
    assert fleet.labels() == ["its key decides"]


def test_the_guards_hold_under_protocol_1(any_fleet):
    fleet = any_fleet(tenancy_tiers=ROOM_FOR_TWO, task_protocol=1)
    result = chord([fleet.add.s(1).set(tenant="acme"), fleet.add.s(2).set(tenant="acme")], fleet.echo.s()).delay()
    fleet.tenancy.drain("beta")
    for tenant, refusal in (("acme", BacklogFull), ("beta", Draining)):
        with pytest.raises(refusal):
            fleet.keyed.delay(tenant)
    fleet.worker()
    assert result.get(PATIENCE) == [1, 2]
    assert [event.tenant for event in fleet.history("start", task="add")] == ["acme", "acme"]


def add_fan_out(project):
    @project.task(name="fan_out")
    def fan_out(whole, **options):
        keyed = project.app.tasks["keyed"]
        try:
            (group(keyed.s("drained"), keyed.s("drained")) if whole else keyed.s("drained")).apply_async(**options)
        except EnqueueRefused:
            return "refused"
        return "sent"


def test_the_guard_option(make_fleet):
    fleet = make_fleet(extend=f"{__name__}:add_fan_out")
    header = [fleet.work.s(gate="go"), fleet.plain.s(gate="go")]
    callback = chord(header, fleet.keyed.si("drained")).set(guard=True).delay()
    fleet.tenancy.drain("drained")
    fleet.worker()
    for whole in (False, True):
        answers = [fleet.fan_out.delay(whole, **options).get(PATIENCE) for options in ({}, {"guard": True})]
        assert answers == ["sent", "refused"]
    fleet.keyed.apply_async(["drained"], guard=False).get(PATIENCE)
    fleet.open("go")
    assert callback.get(PATIENCE)[0] == "drained"


def test_a_call_can_be_checked_now_and_sent_later(any_fleet, heard):
    fleet = any_fleet(tenancy_tiers={"free": {"enqueue_limit": "1/h", "max_backlog": 2}})
    check, options = extension_of(fleet.app).check_send, {"countdown": "1m"}
    for args, error in (([], TypeError), ([""], InvalidTenant), (["acme", object()], EncodeError)):
        with pytest.raises(error):
            check(fleet.keyed, args, {}, options)
    with pytest.raises(BacklogFull):
        check(fleet.keyed, ["acme"], {}, options, pending=2)
    check(fleet.keyed, ["acme"], {}, options, pending=1)
    with pytest.raises(RateLimitError):
        check(fleet.keyed, ["acme"], {}, options)
    assert (heard, options, fleet.tenancy.tenants()) == ([], {"countdown": "1m"}, [])
    fleet.keyed.apply_async(["acme"], **options, guard=False)
    assert fleet.tenancy.tenant("acme").scheduled == 1


@pytest.mark.parametrize("duration", ["1h 30m", "5400", datetime.timedelta(minutes=90)])
def test_countdown_and_expires_take_any_duration(make_fleet, connect, duration):
    fleet, sent = make_fleet(), {}
    connect(signals.after_task_publish, lambda headers, **_: sent.update(headers))
    fleet.work.apply_async(countdown=duration, expires=duration)
    for name in ("eta", "expires"):
        assert (datetime.datetime.fromisoformat(sent[name]) - fleet.app.now()).total_seconds() == pytest.approx(
            5400, abs=PATIENCE
        )


@pytest.mark.parametrize("headers", [{"a": {(1, 2): 3}}, {"a": [{"b": {(1,): 3}}]}, {(1, 2): 3}, {"a": object()}])
def test_a_header_that_celery_refuses_is_refused(make_fleet, headers):
    fleet = make_fleet()
    for task in (fleet.plain, fleet.work):
        with pytest.raises(TypeError):
            task.apply_async(headers=headers)
    with pytest.raises(InvalidTask, match="priority must be"):
        fleet.work.apply_async(priority="high")
    assert not any(queue.waiting for queue in fleet.tenancy.queues())
