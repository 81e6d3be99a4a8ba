"""Asking the resolver, with no Redis and no database."""

import asyncio
import threading
import time

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from celery_tenancy import ConfigurationError
from celery_tenancy.app import resolver, tiers
from celery_tenancy.app.event_loop import off_loop
from celery_tenancy.model.settings import parse_settings
from tests.conftest import TIERS


def tiers_of(function, **options):
    return tiers.Tiers(parse_settings([("tenancy_tiers", TIERS), ("tenancy_tier_resolver", function)]), **options)


def answering(*answers):
    remaining = list(answers)

    def function(tenant):
        if isinstance(answer := remaining.pop(0), Exception):
            raise answer
        return answer

    return function


def test_a_failure_is_not_cached_as_an_answer(monkeypatch):
    monkeypatch.setattr(resolver.Breaker, "SLOW_SECONDS", 60)
    cache = tiers_of(answering(*[KeyError("down")] * 5, "gold", "pro"))
    assert [cache.for_send("acme")[0] for _ in range(8)] == [None] * 6 + ["pro"] * 2


def test_a_failure_keeps_the_old_answer_and_its_age(monkeypatch):
    cache = tiers_of(answering("pro", KeyError("down")))
    first = cache.for_send("acme")
    monkeypatch.setattr(tiers, "TIER_CACHE_SECONDS", 0)
    assert cache.for_send("acme") == first


def test_refresh_asks_now_and_raises():
    cache = tiers_of(answering("pro", None, KeyError("down"), "gold"))
    assert [cache.for_send("acme")[0], cache.refresh("acme")[0], cache.for_send("acme")[0]] == ["pro", "free", "free"]
    with pytest.raises(KeyError):
        cache.refresh("acme")
    with pytest.raises(ConfigurationError, match="unknown tier 'gold'"):
        cache.refresh("acme")


def test_a_slow_answer_does_not_undo_a_later_refresh():
    def function(tenant):
        if asked.append(tenant) or len(asked) > 1:
            return "enterprise"
        cache.refresh(tenant)
        return "free"

    asked, cache = [], tiers_of(function)
    assert cache.for_send("acme")[0] == "enterprise"


def test_the_callers_time_limit_is_not_taken_for_a_failure():
    with pytest.raises(SoftTimeLimitExceeded):
        tiers_of(answering(SoftTimeLimitExceeded())).for_send("acme")


def test_an_async_resolver_runs_on_the_loop_that_awaits_the_send():
    async def function(tenant):
        loops[tenant] = asyncio.get_running_loop()
        return "pro"

    async def view():
        answers = [cache.for_send("blocking"), await off_loop(lambda: cache.for_send("awaited"))]
        assert loops["awaited"] is asyncio.get_running_loop()
        return answers

    loops, cache = {}, tiers_of(function)
    assert [tier for tier, _ in (*asyncio.run(view()), cache.for_send("no loop"))] == ["pro"] * 3
    assert loops["blocking"] is loops["no loop"]


def test_a_resolver_that_hangs_is_given_up_and_then_left_alone(monkeypatch, caplog):
    async def function(tenant):
        asked.append(tenant)
        await asyncio.sleep(60)

    monkeypatch.setattr(resolver, "PATIENCE_SECONDS", 0.3)
    asked, cache = [], tiers_of(function)
    assert {cache.for_send(f"tenant-{number}")[0] for number in range(20)} == {None}
    assert len(asked) == 3
    assert caplog.text.count("tenancy_tier_resolver failed") == 1


def test_one_tenants_failures_hold_back_no_other():
    def function(tenant):
        time.sleep(0.03)
        return {"acme": "pro"}[tenant]

    cache = tiers_of(function)
    assert [cache.for_send(tenant)[0] for tenant in ["unknown"] * 4 + ["acme"]] == [None] * 4 + ["pro"]


def test_a_page_is_asked_for_in_parallel_and_only_where_redis_has_no_fresh_answer():
    def function(tenant):
        asked.append(tenant)
        together.wait(20)
        return "pro"

    now, asked, together = time.monotonic(), [], threading.Barrier(8)
    cache = tiers_of(function, in_store=lambda _: {"fresh": ("enterprise", now - 1), "0": ("free", now - 61)})
    answers = cache.for_adoption(["fresh", *"01234567", "0"])
    assert {tenant: tier for tenant, (tier, _) in answers.items()} == {
        "fresh": "enterprise",
        **dict.fromkeys("01234567", "pro"),
    }
    assert sorted(asked) == list("01234567")


def test_a_page_does_not_wait_for_a_thread_that_hangs(monkeypatch):
    monkeypatch.setattr(resolver, "PATIENCE_SECONDS", 0.5)
    release = threading.Event()
    cache = tiers_of(lambda tenant: "pro" if tenant == "acme" else release.wait(60))
    try:
        assert {tenant: tier for tenant, (tier, _) in cache.for_adoption(["hangs", "acme"]).items()} == {
            "hangs": None,
            "acme": "pro",
        }
    finally:
        release.set()
