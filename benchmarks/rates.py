"""Rate limits: how exact, how orderly and how cheap."""

import itertools
from collections import Counter
from functools import partial
from types import SimpleNamespace

import redis

from tests.harness.history import most_in_window
from tests.harness.processes import until

from .fleets import OURS, PLAIN, WEIGHTS, fleet_of, send_all, start_worker
from .measuring import THIS, calls_a_second, compare, report, scaled, worst_share_error

RUN_FIGURES = {
    "deliveries": "deliveries a task",
    "lead": "longest lead of a later task, in ms",
    "most": "most starts in a second",
    "used": "% of the allowed rate",
}


def limited_run(project, count, rate, task="limited", **config):
    with fleet_of(project, rate=rate, count_deliveries=True, **config) as fleet:
        fleet.workers(2, pool="prefork", size=4, level="WARNING")
        for number in range(count):
            fleet.app.tasks[task].delay("free-1", number=number)
        until(lambda: len(fleet.history("ran")) >= count, timeout=300, pause=0.5)
        ran = sorted(fleet.history("ran"), key=lambda event: event.at)
        overtaken = [other.at - one.at for one, other in itertools.combinations(ran, 2) if one.number > other.number]
        return SimpleNamespace(
            deliveries=len(fleet.history("delivered")) / count,
            lead=1000 * max(overtaken, default=0),
            most=most_in_window(ran, 1),
            used=100 * (count - rate) / (ran[-1].at - ran[rate - 1].at) / rate,
        )


def rate_limits():
    """How exact and orderly a rate limit is, beside retrying on plain Celery."""
    tiers = {"free": {"rate_limit": "50/s"}}
    tier_run = partial(limited_run, OURS, 50 * scaled(10, 2), 50, "work", tenancy_tiers=tiers)
    compare("tier at 50/s", RUN_FIGURES, {THIS: tier_run})
    for rate in (50, 10):
        count = rate * scaled(10, 2)
        sides = {
            THIS: partial(limited_run, OURS, count, rate),
            "retry recipe": partial(limited_run, PLAIN, count, rate),
        }
        compare(f"{count} tasks at {rate}/s", RUN_FIGURES, sides)


def shared_run(tenants, count, backlog):
    """What ran after the first second's burst, and Redis's CPU time a task."""
    count, each = scaled(count, 500), max(scaled(backlog, 3000) // len(tenants), 2)
    with fleet_of(OURS, rate=500) as fleet:
        send_all(fleet.limited, [(tenant,) for _ in range(each) for tenant in tenants])
        start_worker(fleet, pool="prefork", size=4)
        until(lambda: len(fleet.history("ran")) >= 500, pause=0.1)
        cpu, first = fleet.redis.cpu_seconds(), len(fleet.history("ran"))
        until(lambda: len(fleet.history("ran")) >= first + count, pause=0.1)
        ran = fleet.history("ran")[first:]
        return SimpleNamespace(ran=ran, cpu=(fleet.redis.cpu_seconds() - cpu) / len(ran) * 1e6)


def shared_limit():
    """How a limit of 500/s is divided between tenants, and what that costs Redis."""
    shares = Counter(event.tenant for event in shared_run(WEIGHTS, 5000, 18_000).ran)
    report("shared by weights 1:5:20, worst error of a share", "%", worst_share_error(shares, WEIGHTS))
    sides = {
        f"{count:,} tenants": partial(shared_run, [f"free-{number}" for number in range(count)], 5000, 20_000)
        for count in (scaled(10_000), 10)
    }
    compare("a shared limit", {"cpu": "µs of Redis's CPU to start and finish a task"}, sides)


def limiter():
    """RateLimiter, beside the limits package."""
    import limits

    from celery_tenancy import RateLimiter
    from celery_tenancy.app.extension import extension_of
    from tests.harness.simulation import skip_ahead

    with fleet_of(OURS) as fleet:
        server, store = fleet.redis, extension_of(fleet.app).store
        client = redis.Redis(port=server.port)
        theirs = limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(server.url))

        def afresh(call):
            client.flushall()
            return calls_a_second(call, 0.5)

        for rates in (["1000/second"], ["1000/second", "50000/minute"]):
            ours, items = RateLimiter(client, rates, name="bench"), list(map(limits.parse, rates))
            sides = {
                THIS: partial(afresh, lambda n, ours=ours: ours.acquire(f"key{n % 100}")),
                "limits": partial(afresh, lambda n, items=items: all(theirs.hit(i, f"key{n % 100}") for i in items)),
            }
            compare(f"acquire, {len(rates)} window(s)", "calls/s", sides)

        big, small = RateLimiter(client, "1000000/d", name="big"), RateLimiter(client, "10/d", name="small")
        client.flushall()
        for _ in range(1400):
            # A day's use, played fast by moving the store's clock on a minute a call.
            skip_ahead(store, 60)
            assert big.acquire("key", cost=700)
        size = sum(client.memory_usage(key, samples=0) for key in client.scan_iter())
        report("all keys of a quota of a million a day, used for a day", "bytes", size)
        skip_ahead(store, 3 * 3600)
        assert big.check("key").remaining > 100_000, "The clock did not move."
        calls = itertools.count()
        sides = {
            "a million a day": partial(calls_a_second, lambda _: big.acquire("key"), 0.5),
            "ten a day": partial(calls_a_second, lambda _: small.acquire(next(calls) // 10), 0.5),
        }
        compare("a call on a quota", "calls/s", sides)
