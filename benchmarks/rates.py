"""Rate limits: how exact, how orderly and how cheap."""

import itertools
from collections import Counter

import redis

from tests.harness.history import most_in_window
from tests.harness.processes import until

from .bench import (
    OURS,
    PLAIN,
    WEIGHTS,
    alternating,
    fleet_of,
    per_call,
    report,
    scratch_redis,
    send_all,
    start_worker,
    worst_share_error,
)

PEER = "retry recipe"


def limited_run(project, count, rate, task="limited", **config):
    """Deliveries a task, the longest lead of a later task, most starts in a second, percent of the allowed rate."""
    with fleet_of(project, rate=rate, count_deliveries=True, **config) as fleet:
        fleet.workers(2, pool="prefork", size=4, level="WARNING")
        for number in range(count):
            fleet.app.tasks[task].delay("free-1", number=number)
        until(lambda: len(fleet.history("ran")) >= count, timeout=300, pause=0.5)
        ran = sorted(fleet.history("ran"), key=lambda event: event.at)
        overtaken = [other.at - one.at for one, other in itertools.combinations(ran, 2) if one.number > other.number]
        return (
            len(fleet.history("delivered")) / count,
            1000 * max(overtaken, default=0),
            most_in_window(ran, 1),
            100 * (count - rate) / (ran[-1].at - ran[rate - 1].at) / rate,
        )


def report_run(name, ours, peer=(None,) * 4):
    labels = [
        ("deliveries", "a task"),
        ("longest lead of a later task", "ms"),
        ("most in a second", "starts"),
        ("rate", "% allowed"),
    ]
    for (label, unit), mine, theirs in zip(labels, ours, peer, strict=True):
        report(f"{name}: {label}", unit, mine, theirs, PEER)


def rate_limits():
    report_run("tier at 50/s", limited_run(OURS, 1000, 50, "work", tenancy_tiers={"free": {"rate_limit": "50/s"}}))
    for count, rate in ((1000, 50), (200, 10)):
        report_run(f"{count} tasks at {rate}/s", limited_run(OURS, count, rate), limited_run(PLAIN, count, rate))


def shared_run(tenants, count):
    """The events, and Redis's CPU time a task in microseconds."""
    with fleet_of(OURS, rate=500) as fleet:
        send_all(fleet.limited, [(tenant,) for _ in range(30_000 // len(tenants)) for tenant in tenants])
        start_worker(fleet, pool="prefork", size=4)
        until(lambda: len(fleet.history("ran")) >= 1000, pause=0.1)
        cpu, first = fleet.redis.cpu_seconds(), len(fleet.history("ran"))
        until(lambda: len(fleet.history("ran")) >= first + count, pause=0.1)
        ran = fleet.history("ran")[first:]
        return ran, (fleet.redis.cpu_seconds() - cpu) / len(ran) * 1e6


def shared_limit():
    ran, _ = shared_run(WEIGHTS, 5000)
    report(
        "shared by weights 1:5:20, worst error of a share",
        "%",
        worst_share_error(Counter(e.tenant for e in ran), WEIGHTS),
    )
    few, many = (shared_run([f"free-{number}" for number in range(count)], 5000)[1] for count in (10, 10_000))
    report("Redis CPU a task, shared by 10,000 tenants", "µs", many, few, "10 tenants")


def limiter():
    import limits

    from celery_tenancy import RateLimiter

    with scratch_redis() as scratch:
        client = redis.Redis(port=scratch.server.port)
        theirs = limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(scratch.server.url))

        def calls_a_second(call):
            client.flushall()
            return 1 / per_call(call, 4000)

        for rates in (["1000/second"], ["1000/second", "50000/minute"]):
            ours, items = RateLimiter(client, rates, name="bench"), list(map(limits.parse, rates))
            contenders = [
                lambda ours=ours: calls_a_second(lambda n: ours.acquire(f"key{n % 100}")),
                lambda items=items: calls_a_second(lambda n: all(theirs.hit(item, f"key{n % 100}") for item in items)),
            ]
            report(f"acquire, {len(rates)} window(s)", "calls/s", *alternating(contenders, 7), "limits")

        big, small = RateLimiter(client, "1000000/d", name="big"), RateLimiter(client, "10/d", name="small")
        client.flushall()
        for _ in range(1400):
            # A day's use, played fast by moving the store's clock on a minute a call.
            client.hincrby("{tenancy}:1:meta", "offset", 60_000)
            assert big.acquire("key", cost=700)
        report(
            "state of a quota of a million a day, used for a day", "bytes", client.memory_usage(client.keys("*big*")[0])
        )
        calls = itertools.count()
        contenders = [
            lambda: per_call(lambda n: big.acquire("key"), 2000) * 1e6,
            lambda: per_call(lambda n: small.acquire(next(calls) // 10), 2000) * 1e6,
        ]
        report("a call on that quota", "µs", *alternating(contenders, 7), "a quota of ten")
