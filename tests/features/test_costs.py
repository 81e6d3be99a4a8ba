import math
import random
from datetime import datetime, timezone

import pytest
import redis

from celery_tenancy import ConfigurationError, InvalidTask, RateLimit, RateLimiter

ALGORITHMS = ["sliding", "fixed", "smooth"]


def asker(shop, limit):
    @shop.task(bind=True, limits=[limit])
    def ask(self, account, estimate, true=None):
        if true is not None:
            self.report_cost(limit, true)

    return ask


def tokens(rate="1000/m", **options):
    return RateLimit(rate, name="tokens", cost="estimate", **options)


@pytest.mark.parametrize("algorithm", ["sliding", "fixed"])
def test_a_refund_lets_others_start_at_once(shop, algorithm):
    ask, fleet = asker(shop, tokens(algorithm=algorithm)), shop.open()
    for _ in range(8):
        ask.delay("acme", 600, 100)
    assert len(fleet.run()) == 5
    assert fleet.tenancy.usage("acme")[0].costs == {"tokens": 500}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_overrun_is_waited_out_over_several_windows(shop, algorithm):
    ask, fleet = asker(shop, tokens(algorithm=algorithm)), shop.open()
    ask.delay("acme", 100, 3500)
    ask.delay("acme", 100)
    first, second = fleet.run(duration=600)
    assert 179 <= (second.started_at - first.started_at).total_seconds() <= 225


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_wrong_estimates_spend_the_true_limit(shop, algorithm):
    ask, fleet, chance = asker(shop, tokens(algorithm=algorithm)), shop.open(), random.Random(1)
    for _ in range(400):
        true = chance.randint(15, 60)
        ask.delay("acme", true * 3 ** chance.uniform(-1, 1), true)
    spent = sum(run.args[2] for run in fleet.run(duration=599))
    assert 0.95 * 10_000 <= spent <= 10_000 + 60


def test_a_late_refund_does_not_merge_old_charges_into_the_next(shop):
    ask, fleet = asker(shop, tokens()), shop.open()
    with redis.Redis.from_url(fleet.redis_url) as client:
        limiter = RateLimiter(client, "1000/m", name="tokens")
        ask.delay("acme", 900)
        fleet.run(duration=30)
        limiter.adjust(amount=-100)
        ask.delay("acme", 100)
        ask.delay("acme", 800)
        assert len(fleet.run(duration=31)) == 2


@pytest.mark.parametrize("cost", [-1, math.nan, "5", 1e300])
def test_a_bad_cost_is_named(shop, cost):
    with pytest.raises(InvalidTask, match="report_cost for 'tokens'"):
        asker(shop, tokens())("acme", 1, cost)


def test_a_limiter_adjusts_the_budget_that_tasks_wait_for(shop):
    ask, fleet = asker(shop, tokens(by="tenant")), shop.open()
    with redis.Redis.from_url(fleet.redis_url) as client:
        limiter = RateLimiter(client, "1000/m", name="tokens")
        assert not limiter.adjust("acme", 1500)
        ask.delay("acme", 100)
        assert fleet.run() == []
        assert limiter.adjust("acme", -700).remaining == 200
        assert len(fleet.run()) == 1


def test_a_month_is_a_calendar_month(shop):
    ask, fleet = asker(shop, tokens("2/month")), shop.open(start=datetime(2028, 1, 31, tzinfo=timezone.utc))
    for _ in range(7):
        ask.delay("acme", 1)
    days = [f"{run.started_at:%m-%d}" for run in fleet.run(duration="70d")]
    assert days == ["01-31", "01-31", "02-01", "02-01", "03-01", "03-01", "04-01"]
    assert "2/month" in str(fleet.tenancy.limits())
    with pytest.raises(ConfigurationError, match="one calendar month"):
        RateLimit("5/3 months")
