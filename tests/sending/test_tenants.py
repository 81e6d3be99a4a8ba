"""Naming and inheriting a tenant, and placing it in a tier."""

import asyncio
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery, chain, chord, group

from celery_tenancy import InvalidTask, InvalidTenant, RateLimit, TenantTask, current_tenant, tenant_context
from celery_tenancy.app import tiers
from tests.harness.foreign import run_without_package


def tenants_by_label(fleet, count):
    return {event.label: event.tenant for event in fleet.wait("start", count)}


def test_every_way_of_naming_a_tenant(any_fleet):
    fleet = any_fleet()
    fleet.worker()
    fleet.keyed.delay("positional", "positional")
    fleet.keyed.delay(account="keyword", label="keyword")
    fleet.work.apply_async(["call"], tenant="call")
    fleet.work.s("set").set(tenant="set").delay()
    fleet.app.send_task("work", ["header"], headers={"tenant": "header"})
    with tenant_context("context"):
        fleet.work.delay("context")
        fleet.plain.delay("context, plain")
        fleet.keyed.delay("key", "key")
        fleet.work.apply_async(["named"], tenant="named")
        with tenant_context(None):
            fleet.work.delay(None)
    fleet.parent.apply_async(tenant="parent")
    seen = tenants_by_label(fleet, 11)
    assert (seen.pop("child"), seen.pop("context, plain")) == ("parent", "context")
    assert seen == {
        name: name for name in ("positional", "keyword", "call", "set", "header", "context", "key", "named", None)
    }


def test_a_producer_without_the_package_is_adopted(any_fleet):
    fleet = any_fleet()
    run_without_package(
        fleet,
        """
        app.send_task("work", ["header"], headers={"tenant": 42})
        app.send_task("keyed", ["acme", "argument"])
        app.send_task("work", ["option"], tenant="beta", countdown=0.2, compression="zlib")
        """,
    )
    fleet.worker()
    seen = tenants_by_label(fleet, 3)
    # AMQP drops a property that it does not know.
    option = "beta" if fleet.config["broker_url"].startswith("redis") else None
    assert seen == {"header": "42", "argument": "acme", "option": option}
    fleet.assert_tidy()


def test_a_bad_adopted_message_fails_alone(any_fleet):
    fleet = any_fleet(limited=[{"rate": "100/s", "by": "user", "cost": "tokens"}])
    run_without_package(
        fleet,
        """
        app.send_task("work", task_id="tenant", headers={"tenant": "x" * 300})
        app.send_task("limited", task_id="group")
        app.send_task("limited", kwargs={"user": 1, "tokens": -1}, task_id="cost")
        app.send_task("limited", kwargs={"user": 1, "label": "good"}, task_id="good")
        """,
    )
    fleet.worker()
    assert fleet.app.AsyncResult("good").get(20) == "good"
    for task_id, cause in (("tenant", "300 characters"), ("group", "group is missing"), ("cost", "negative")):
        assert cause in str(fleet.app.AsyncResult(task_id).get(20, propagate=False))
    fleet.assert_tidy()


def test_a_canvas_carries_its_tenant_through_plain_tasks(any_fleet):
    fleet = any_fleet()
    fleet.worker()
    work, plain = fleet.work, fleet.plain
    with tenant_context("outer"):
        chain(fleet.keyed.si("own", "own"), plain.si("a"), work.si("b")).delay()
    chain(fleet.keyed.si("first", "first"), plain.si("c"), work.si("d")).delay()
    chain(plain.si("e"), work.si("f")).apply_async(tenant="whole")
    expected = {"own": "own", "a": "outer", "b": "outer", "c": "first", "d": "first", "e": "whole", "f": "whole"}
    assert tenants_by_label(fleet, 8) == {**expected, "first": "first"}


@pytest.mark.patch("chord.run")
def test_a_chords_callback_never_inherits_from_a_member(any_fleet):
    fleet = any_fleet()
    fleet.worker()
    members = [fleet.keyed.si("a", "member"), fleet.keyed.si("b", "member") | fleet.work.si("member")]
    callback = fleet.work.si("callback") | fleet.work.si("callback")
    chord(members, callback).delay().get(20)
    assert [event.tenant for event in fleet.history("start", label="callback")] == [None, None]
    with tenant_context("owner"):
        chord(members, callback).delay().get(20)
    assert [event.tenant for event in fleet.history("start", label="callback")][2:] == ["owner", "owner"]


def test_a_signature_can_be_sent_again_for_another_tenant(make_fleet):
    fleet = make_fleet()
    fleet.worker()
    first = fleet.work.si("first")
    first.link(fleet.work.si("linked"))
    for tenant in ("a", "b"):
        with tenant_context(tenant):
            first.delay()
    assert sorted(event.tenant for event in fleet.wait("start", 2, label="linked")) == ["a", "b"]


def test_contexts_are_apart_in_threads_and_coroutines():
    async def inside(name):
        with tenant_context(name):
            await asyncio.sleep(0)
            return current_tenant().id

    async def together():
        return await asyncio.gather(*map(inside, "abc"))

    assert asyncio.run(together()) == list("abc")
    with tenant_context("main"), ThreadPoolExecutor() as threads:
        assert threads.submit(current_tenant).result() is None
    assert current_tenant() is None


def test_one_id_has_one_spelling_and_any_text_is_safe(make_fleet):
    fleet, identifier = make_fleet(), uuid.uuid4()
    odd = ["a:b", "a", "*", "{x}", "ü\n\x00", " a", "x" * 256]
    for tenant in (42, "42", identifier, str(identifier), *odd):
        fleet.keyed.delay(tenant)
    assert {info.id: info.waiting for info in fleet.tenancy.tenants()} == {
        "42": 2,
        str(identifier): 2,
        **dict.fromkeys(odd, 1),
    }
    assert fleet.tenancy.clear("*") == fleet.tenancy.clear("a") == 1


@pytest.mark.parametrize(
    ("tenant", "cause"),
    [("", "empty"), ("x" * 257, "257 characters"), (1.5, "not float"), (True, "not bool"), (None, "NoneType")],
)
def test_a_bad_tenant_id_is_refused_at_the_send(make_fleet, tenant, cause):
    fleet = make_fleet()
    with pytest.raises(InvalidTenant, match=f"tenant_key 'account'.*{cause}"):
        fleet.keyed.delay(tenant)
    assert not fleet.redis.client.keys("*tenancy*")


def test_other_bad_sends(make_fleet):
    fleet = make_fleet()
    with pytest.raises(InvalidTenant, match="names tenant 'b', but tenant_key gives 'a'"):
        fleet.keyed.apply_async(["a"], tenant="b")
    with pytest.raises(InvalidTask, match="priority must be"):
        fleet.work.apply_async(priority="high")
    with pytest.raises(InvalidTask, match="16 MiB"):
        fleet.echo.delay("x" * 2**24)
    with pytest.raises(InvalidTenant):
        group(fleet.keyed.s("good"), fleet.keyed.s("")).delay()
    assert not fleet.redis.client.keys("*tenancy*")


def test_the_resolver_is_cached_and_a_failure_keeps_the_last_tier(make_fleet, monkeypatch, caplog):
    answers = iter(["PRO", KeyError("down"), "gold", "enterprise", KeyError("down")])

    def resolver(tenant):
        answer = next(answers)
        if isinstance(answer, Exception):
            raise answer
        return answer

    fleet = make_fleet(tenancy_tier_resolver=resolver)

    def tier_after_a_send(tenant):
        fleet.keyed.delay(tenant)
        return fleet.tenancy.tenant(tenant).tier

    monkeypatch.setattr(tiers, "TIER_CACHE_SECONDS", 0)
    assert [tier_after_a_send("acme") for _ in range(3)] == ["pro"] * 3
    fleet.keyed.delay("acme")
    monkeypatch.undo()
    assert [tier_after_a_send("acme") for _ in range(3)] == ["enterprise"] * 3
    assert tier_after_a_send("new") == "free"
    assert "unknown tier 'gold'" in caplog.text
    assert "failed for tenant 'acme'" in caplog.text


@pytest.mark.patch("WorkController.setup_queues")
def test_a_tiers_queue_gives_way_to_the_call_and_to_task_routes(any_fleet):
    unique = uuid.uuid4().hex
    big, routed, named = (name + unique for name in ("big", "routed", "named"))
    fleet = any_fleet(tenancy_tiers={"free": {}, "big": {"weight": 2, "queue": big}}, task_routes={"other": routed})
    fleet.tenancy.set_tier("acme", "big")
    with tenant_context("acme"):
        results = [fleet.work.delay(), fleet.other.delay(), fleet.work.apply_async(queue=named)]
    assert [fleet.status(result).queue for result in results] == [big, routed, named]
    fleet.worker()
    results[0].get(20)
    assert fleet.status(results[1]).reason == "no-worker"
    worker = fleet.worker("-Q", f"{routed},{named}", "-X", named)
    results[1].get(20)
    fleet.app.control.add_consumer(named, destination=[worker.hostname], reply=True, timeout=20)
    results[2].get(20)
    assert {event.tier for event in fleet.history("start")} == {"big"}


@pytest.fixture
def offline():
    app = Celery(set_as_current=False, broker="redis://127.0.0.1:1/0")
    app.conf.update(task_always_eager=True, tenancy_tiers={"free": {"rate_limit": "1/m"}})

    @app.task(base=TenantTask, bind=True, shared=False, tenant_key=lambda account=None: account)
    def report(self, account=None):
        self.checkpoint(1)
        assert self.last_checkpoint == 1
        assert not self.abort_signal.aborted
        assert self.tenant == current_tenant()
        return self.tenant and (self.tenant.id, self.tenant.tier)

    @app.task(base=TenantTask, shared=False, limits=[RateLimit("1/m")])
    def outer():
        return report(), report("inner"), report.delay().result

    return report, outer


def test_eager_tasks_and_direct_calls_need_no_redis(offline):
    report, outer = offline
    assert [report.delay("acme").get() for _ in range(5)] == [("acme", "free")] * 5
    assert (report(7), report()) == (("7", "free"), None)
    assert outer.apply_async(tenant="acme").get() == (("acme", "free"), ("inner", "free"), ("acme", "free"))
    with tenant_context("context"):
        assert (report.si() | report.si()).delay().get() == ("context", "free")


def test_a_nested_canvas_keeps_the_tenant_that_was_set_on_it(make_fleet):
    fleet = make_fleet()
    fleet.worker()

    def pair(label):
        return [fleet.work.si(label), fleet.work.si(label)]

    shared = fleet.work.si("outer")
    with tenant_context("outer"):
        group(group(pair("a")).set(tenant="a"), group(pair("b")).set(tenant="b")).delay()
        (chain(pair("c")).set(tenant="c") | group(pair("d")).set(tenant="d") | shared).delay()
        chord(pair("e"), fleet.work.si("e")).set(tenant="e").delay()
        (shared | fleet.work.si()).set(tenant="never sent")
        shared.delay()
    group(fleet.work.si("own").set(tenant="own"), fleet.work.si("whole")).apply_async(tenant="whole")
    assert {event.label == event.tenant for event in fleet.wait("start", 15)} == {True}


def test_without_an_inherited_tenant_each_link_follows_the_one_before(make_fleet):
    fleet = make_fleet()
    fleet.worker()
    members = [fleet.keyed.si("x"), fleet.keyed.si("y")]
    links = [fleet.keyed.si("a"), fleet.keyed.si("b"), fleet.plain.si("next"), chord(members, fleet.work.si("joined"))]
    chain(links).delay().get(20)
    assert [event.tenant for event in fleet.history("start") if event.label] == ["b", "b"]


@pytest.mark.patch("Backend.chord_error_from_stack")
def test_a_chords_errback_does_not_run_under_a_members_tenant(make_fleet):
    fleet = make_fleet()
    fleet.worker()
    members = [fleet.scripted.si("fail").set(tenant="a"), fleet.work.si(seconds=0.1).set(tenant="b")]
    with tenant_context("owner"):
        chord(members, fleet.work.si().on_error(fleet.errback.s())).delay()
    assert fleet.wait("errback")[0].tenant == "owner"


def test_a_retry_with_headers_of_its_own_keeps_the_tenant(make_fleet):
    fleet = make_fleet()
    fleet.worker()
    fleet.scripted.apply_async(["retry with headers"], tenant="acme").get(20)
    assert [event.tenant for event in fleet.history("start")] == ["acme", "acme"]


def test_a_stamp_may_be_called_tenant(make_fleet):
    fleet = make_fleet()
    signature = group(fleet.work.s(), fleet.work.s())
    signature.stamp(tenant="acme")
    results = signature.delay()
    fleet.app.control.revoke_by_stamped_headers({"tenant": "acme"})
    assert [result.state for result in results] == ["REVOKED"] * 2


def test_an_app_that_does_not_use_the_package_is_left_alone(redis_server):
    app = Celery(broker=redis_server.url, set_as_current=False)
    app.send_task("theirs", headers={"tenant": {"id": 1}})
    (message,) = redis_server.client.lrange("celery", 0, -1)
    assert json.loads(message)["headers"]["tenant"] == {"id": 1}
    assert not redis_server.client.keys("*tenancy*")
