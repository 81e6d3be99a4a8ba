import asyncio
import math
import random
import time

import pytest
import redis.asyncio

from celery_tenancy import AsyncRateLimiter, ConfigurationError, InvalidTask, RateLimiter
from celery_tenancy.store import clock
from tests.harness.internals import package_keys, store_on, stores_text
from tests.harness.simulation import ScriptWorker


class Sliding:
    def __init__(self, limit, period):
        self.limit, self.period, self.spent = limit, period, []

    def room(self, now):
        return self.limit - sum(cost for at, cost in self.spent if at > now - self.period)

    def fits(self, now, cost):
        return cost <= self.room(now)

    def spend(self, now, cost):
        self.spent.append((now, cost))


class Fixed(Sliding):
    def room(self, now):
        return self.limit - sum(cost for at, cost in self.spent if at // self.period == now // self.period)


class Smooth(Sliding):
    burst, empty_at = 3, 0

    def fits(self, now, cost):
        return (self.empty_at - now) * self.limit / self.period <= max(self.burst - cost, 0)

    def spend(self, now, cost):
        self.empty_at = max(self.empty_at, now) + cost * self.period / self.limit


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model", [Sliding, Fixed, Smooth])
def test_each_algorithm_agrees_with_a_plain_model(redis_server, model, seed):
    dice, client, store = random.Random(seed), redis_server.client, store_on(redis_server)
    windows = [model(7, 36_000), model(20, 180_000)]
    options = {"burst": Smooth.burst} if model is Smooth else {}
    limiter = RateLimiter(client, ["7/10h", "20/50h"], name="model", algorithm=model.__name__, **options)
    now, answers = 1_800_000_100, set()
    for _ in range(300):
        now += dice.choice([1, 1, 2, 5, 20]) * 1013
        clock.stop(store, now)
        cost = dice.choice([1, 1, 2, 5])
        expected = all(window.fits(now, cost) for window in windows)
        assert limiter.check("key", cost).acquired == expected
        decision = limiter.acquire("key", cost)
        assert decision.acquired == expected
        answers.add(expected)
        if expected:
            for window in windows:
                window.spend(now, cost)
        else:
            assert all(window.fits(now + decision.retry_after + 0.002, cost) for window in windows)
            assert not all(window.fits(now + decision.retry_after - 0.002, cost) for window in windows)
        if model is not Smooth:
            assert decision.remaining == min(window.room(now) for window in windows)
    assert answers == {True, False}


@pytest.mark.parametrize("seed", range(3))
def test_a_big_quota_has_small_state_never_overshoots_and_loses_little(redis_server, seed):
    dice, client, model = random.Random(seed), redis_server.client, Sliding(10**6, 86_400)
    limiter, store, now = RateLimiter(client, "1000000/d", name="quota"), store_on(redis_server), 1_800_000_000
    for _ in range(1500):
        now += dice.randint(10, 300)
        clock.stop(store, now)
        cost = dice.randint(1, 6000)
        if limiter.acquire("key", cost):
            assert model.fits(now, cost)
            model.spend(now, cost)
        else:
            assert model.room(now) - cost < 10**6 * 0.03
    assert 0 < sum(map(client.memory_usage, package_keys(client))) < 6500


def test_the_verbs(redis_server):
    limiter = RateLimiter(redis.Redis(port=redis_server.port, decode_responses=True), "3 per Minute", name="api")
    assert limiter.check("a").remaining == limiter.check("a").remaining == 3
    assert [limiter.acquire("a").remaining for _ in range(3)] == [2, 1, 0]
    refused = limiter.acquire("a")
    assert not refused
    assert 0 < refused.retry_after <= refused.reset_in <= 60
    assert not limiter.wait("a", timeout=0.01)
    assert limiter.acquire("b")
    limiter.reset("a")
    assert limiter.acquire("a", cost=3)
    quick = RateLimiter(redis_server.client, "1/50ms", name="quick")
    began = time.monotonic()
    assert all(quick.wait(7, timeout=10) for _ in range(3))
    assert time.monotonic() - began > 0.099
    assert limiter.acquire("secret")
    assert not stores_text(redis_server.client, "secret")


def test_the_async_limiter_shares_the_budget(redis_server):
    async def spend():
        async with redis.asyncio.Redis(port=redis_server.port) as client:
            limiter = AsyncRateLimiter(client, "10/m", name="api")
            decisions = await asyncio.gather(*[limiter.acquire(42) for _ in range(30)])
            assert not await limiter.wait("42", timeout=0.01)
            await limiter.reset(42)
            return sum(map(bool, decisions)), (await limiter.check(42)).remaining

    assert RateLimiter(redis_server.client, "10/m", name="api").acquire("42", cost=4)
    assert asyncio.run(spend()) == (6, 10)


def test_tasks_and_limiters_spend_one_budget_which_an_operator_can_change(make_fleet):
    fleet = make_fleet(limited=[{"rate": "5/h", "name": "vendor", "by": "user"}])
    limiter = RateLimiter(fleet.redis.client, "5/h", name="vendor")
    assert limiter.acquire("ann", cost=3)
    for _ in range(5):
        fleet.limited.delay(user="ann")
    worker = ScriptWorker(fleet.app)
    assert len(worker.claim(5)) == 2
    assert not limiter.acquire("ann")
    fleet.tenancy.set_limit("vendor", "6/h", group="ann")
    assert (limiter.check("ann").remaining, limiter.check("bob").remaining) == (1, 5)
    limiter.reset("ann")
    assert len(worker.claim(5)) == 3


@pytest.mark.parametrize(
    ("key", "cost", "cause"),
    [("a", -1, "negative"), ("a", math.nan, "NaN"), ("a", 11, "never fit"), ("a", "1", "number"), (None, 1, "missing")],
)
def test_bad_calls_name_their_cause(redis_server, key, cost, cause):
    with pytest.raises(InvalidTask, match=cause):
        RateLimiter(redis_server.client, "10/m", name="api").acquire(key, cost)


def test_a_wrong_algorithm_suggests_the_right_one():
    with pytest.raises(ConfigurationError, match="Did you mean 'sliding'"):
        RateLimiter(redis.Redis(host="unused.invalid"), "10/m", algorithm="slidng")
