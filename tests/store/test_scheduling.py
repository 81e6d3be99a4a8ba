"""Who goes next. These drive a real node on a stopped clock, so that shares and rates come out exact."""

from collections import Counter

import pytest
from celery import group

from celery_tenancy.app.extension import extension_of
from tests.harness.history import most_in_window
from tests.harness.simulation import ScriptWorker, skip_ahead, stop_clock

RESOLVER = {"tenancy_tier_resolver": "tests.project:tier_from_name", "result_backend": None}


@pytest.fixture
def make(make_fleet):
    def make(**config):
        fleet = make_fleet(**{**RESOLVER, **config})
        stop_clock(fleet.app)
        return fleet

    return make


def send(task, count, tenant=None, queue=None, **kwargs):
    group(task.s(**{"label": number, **kwargs}) for number in range(count)).apply_async(tenant=tenant, queue=queue)


def tenants_of(claims):
    return Counter(claim.tenant for claim in claims)


def assert_shares(counts, expected, within):
    total, whole = sum(counts.values()), sum(expected.values())
    assert {name: counts[name] / total for name in expected} == pytest.approx(
        {name: part / whole for name, part in expected.items()}, rel=within
    )


WEIGHTS = {"free-1": 1, "pro-1": 5, "enterprise-1": 20}


@pytest.mark.parametrize("queues", [{}, {"enterprise": "big"}, {"free": "small", "pro": "middle", "enterprise": "big"}])
def test_weights_share_the_workers(make, queues):
    weights = {"free": 1, "pro": 5, "enterprise": 20}
    fleet = make(tenancy_tiers={name: {"weight": weights[name], "queue": queues.get(name)} for name in weights})
    for tenant in WEIGHTS:
        send(fleet.work, 1100, tenant)
    claims = ScriptWorker(fleet.app, ["celery", *queues.values()]).run(1300, slots=4)
    assert {claim.queue for claim in claims if claim.tenant == "enterprise-1"} == {queues.get("enterprise", "celery")}
    assert_shares(tenants_of(claims), WEIGHTS, within=0.05)


def test_equal_tenants_get_equal_time_whatever_their_tasks_take(make):
    fleet, seconds = make(), {"free-quick": 0.02, "free-slow": 0.4}
    send(fleet.work, 1200, "free-quick")
    send(fleet.work, 200, "free-slow")
    counts = tenants_of(ScriptWorker(fleet.app).run(1100, slots=4, seconds=lambda claim: seconds[claim.tenant]))
    assert_shares({name: counts[name] * seconds[name] for name in seconds}, dict.fromkeys(seconds, 1), within=0.1)


@pytest.mark.parametrize("scheduling", ["weighted-fair-queue", "round-robin", "strict-priority"])
@pytest.mark.parametrize("rate", [None, "50/s"])
def test_a_newcomer_takes_the_next_slot_behind_a_flood(make, scheduling, rate):
    fleet = make(tenancy_tiers={"free": {"rate_limit": rate}}, tenancy_scheduling=scheduling)
    send(fleet.work, 1000, "free-flood")
    worker = ScriptWorker(fleet.app)
    worker.run(120, slots=4, seconds=lambda claim: 0.4 if claim.label < 100 else 0.001)
    send(fleet.work, 1, "free-quiet")
    assert worker.claim()[0].tenant == "free-quiet"


def test_a_tenant_alone_gets_every_slot_and_owes_nothing_for_it(make):
    fleet = make()
    send(fleet.work, 200, "free-alone")
    worker = ScriptWorker(fleet.app)
    worker.run(20, slots=8)
    long_ones = worker.claim(8)
    assert len(long_ones) == 8
    skip_ahead(worker.store, 600)
    send(fleet.work, 200, "free-back")
    worker.claim(0, [worker.settlement(claim, seconds=600) for claim in long_ones])
    assert min(tenants_of(worker.run(60, slots=2))[name] for name in ("free-alone", "free-back")) >= 20


def test_tenants_that_keep_coming_back_do_not_starve_one_with_a_backlog(make):
    fleet = make()
    send(fleet.work, 300, "free-backlog")
    for number in range(5):
        send(fleet.work, 1, f"free-{number}")
    worker, served = ScriptWorker(fleet.app), Counter()
    for _ in range(240):
        (claim,) = worker.run(1)
        served[claim.tenant] += 1
        if claim.tenant != "free-backlog":
            send(fleet.work, 1, claim.tenant)
    assert len(served) == 6
    assert min(served.values()) >= 12


def test_round_robin_gives_equal_turns(make):
    fleet = make(tenancy_scheduling="Round Robin")
    for tenant in WEIGHTS:
        send(fleet.work, 40, tenant)
    claims = ScriptWorker(fleet.app).run(60, seconds=lambda claim: WEIGHTS[claim.tenant])
    assert tenants_of(claims) == dict.fromkeys(WEIGHTS, 20)


@pytest.mark.parametrize("queue", [None, "big"])
def test_strict_priority_serves_the_heaviest_tier_first_and_rotates_within_it(make, queue):
    tiers = {"free": {}, "pro": {"weight": 5, "queue": queue}}
    fleet = make(tenancy_scheduling="strict_priority", tenancy_tiers=tiers)
    for tenant in ("free-1", "pro-1", "pro-2"):
        send(fleet.work, 3, tenant)
    worker = ScriptWorker(fleet.app, ["celery", "big"])
    assert [claim.tenant for claim in worker.run(9)] == ["pro-1", "pro-2"] * 3 + ["free-1"] * 3


def test_a_change_of_tier_reaches_the_backlog(make):
    fleet = make(tenancy_scheduling="strict-priority")
    send(fleet.work, 5, "pro-1")
    send(fleet.work, 5, "free-1")
    worker = ScriptWorker(fleet.app)
    fleet.tenancy.set_tier("free-1", "Enterprise")
    assert [(claim.tenant, claim.tier) for claim in worker.run(2)] == [("free-1", "enterprise")] * 2
    fleet.tenancy.set_tier("free-1", None)
    assert worker.run(1)[0].tenant == "pro-1"


def test_within_a_tenant_priority_comes_first_and_then_the_order_sent(make):
    fleet = make(tenancy_tiers={"free": {"concurrency": 1, "rate_limit": "10/s"}})
    priorities = [None, 9, 0, 5, 4, 0, None, 6] * 4
    for number, priority in enumerate(priorities):
        (fleet.work, fleet.other)[number % 3 == 0].apply_async([number], tenant="free-1", priority=priority)
    expected = sorted(range(32), key=lambda number: priorities[number] or 0)
    assert [claim.label for claim in ScriptWorker(fleet.app).run(32, slots=4)] == expected


def test_tasks_without_a_tenant_bypass_tier_limits_and_share_one_weight(make):
    fleet = make(tenancy_tiers={"free": {"weight": 3, "concurrency": 1}})
    send(fleet.work, 200)
    send(fleet.other, 200)
    send(fleet.work, 200, "free-1")
    worker = ScriptWorker(fleet.app)
    assert_shares(tenants_of(worker.run(200)), {"": 1, "free-1": 3}, within=0.1)
    assert tenants_of(worker.claim(8)) == {"": 7, "free-1": 1}


def test_held_tenants_cost_nothing(make):
    fleet = make(tenancy_tiers={"free": {"concurrency": 1}})
    group(fleet.keyed.s(f"free-{number // 2}") for number in range(2000)).delay()
    worker = ScriptWorker(fleet.app)
    assert len(worker.claim(2000)) == 1000
    send(fleet.work, 1, "free-last")
    before = fleet.redis.commands_run()
    assert [claim.tenant for claim in worker.claim(4)] == ["free-last"]
    assert fleet.redis.commands_run() - before < 60


def test_a_tenant_cap_and_a_queue_cap_both_hold_and_a_waiter_holds_neither(make):
    fleet = make(tenancy_tiers={"free": {"concurrency": 1}}, tenancy_queues={"celery": {"concurrency": 20}})
    for number in range(50):
        send(fleet.work, 3, f"free-{number}")
    worker = ScriptWorker(fleet.app)
    running, seen = worker.claim(100), set()
    for _ in range(60):
        assert len(tenants_of(running)) == len(running) == 20
        seen.update(tenants_of(running))
        running += worker.claim(100, [worker.settlement(running.pop(0))])
    assert len(seen) == 50


def test_a_held_lane_does_not_hold_up_the_tenants_other_lanes(make):
    fleet = make(limited=[{"rate": "1/h", "by": "user"}])
    send(fleet.limited, 5, "free-1", user="ann")
    send(fleet.limited, 5, "free-1", user="bob")
    send(fleet.work, 2, "free-1")
    claims = ScriptWorker(fleet.app).claim(20)
    assert [claim.kwargs.get("user") for claim in claims] == ["ann", "bob", None, None]


@pytest.mark.parametrize("algorithm", ["sliding", "smooth", "fixed"])
@pytest.mark.parametrize("costs", [(1, 1, 1), (1, 2, 4)])
def test_a_shared_limit_is_divided_by_cost_over_weight(make, algorithm, costs):
    fleet = make(limited=[{"rate": "52/s", "name": "vendor", "cost": "tokens", "algorithm": algorithm}])
    for tenant, cost in zip(WEIGHTS, costs, strict=True):
        send(fleet.limited, 700, tenant, tokens=cost)
    spent = Counter()
    for claim in ScriptWorker(fleet.app).run(700, slots=8, seconds=lambda claim: 0.001):
        spent[claim.tenant] += claim.kwargs["tokens"]
    assert_shares(spent, WEIGHTS, within=0.1)


def test_a_tenant_gains_nothing_at_a_shared_limit_from_having_many_lanes(make):
    fleet = make(limited=[{"rate": "20/s", "name": "vendor"}, {"rate": "1000/s", "by": "user"}])
    for user in range(40):
        send(fleet.limited, 10, "free-many", user=user)
    send(fleet.limited, 400, "free-one", user="only")
    counts = tenants_of(ScriptWorker(fleet.app).run(300, slots=8))
    assert_shares(counts, {"free-many": 1, "free-one": 1}, within=0.1)


def test_several_windows_all_hold_and_a_costly_task_is_not_starved(make):
    fleet = make(limited=[{"rate": ["1/s", "20/m"], "by": "user"}, {"rate": "1000/m", "cost": "tokens"}])
    for user in range(6):
        send(fleet.limited, 50, f"free-{user}", user=user, tokens=30)
    worker = ScriptWorker(fleet.app)
    claims = worker.run(20, slots=4)
    send(fleet.limited, 1, "free-costly", user="costly", tokens=900)
    claims += worker.run(281, slots=4)
    assert most_in_window(claims, 60, lambda claim: claim.kwargs["tokens"]) <= 1000
    for user in range(6):
        own = [claim for claim in claims if claim.kwargs["user"] == user]
        assert (len(own), most_in_window(own, 1)) == (50, 1)
        assert most_in_window(own, 60) <= 20
    # Its fair turn comes when each of the others has spent as much as it costs.
    assert [claim.tenant for claim in claims].index("free-costly") <= 20 + 6 * 30 + 6


def test_a_refusal_by_one_limit_charges_no_other(make):
    fleet = make(limited=[{"rate": "1/h", "by": "user"}, {"rate": "3/h"}])
    for user, count in (("ann", 10), ("bob", 1), ("cy", 1)):
        send(fleet.limited, count, user=user)
    assert [claim.kwargs["user"] for claim in ScriptWorker(fleet.app).claim(20)] == ["ann", "bob", "cy"]


@pytest.mark.parametrize(
    ("one", "other"),
    [({"rate": "1/s"}, {"rate": "1/0.7s"}), ({"limit": 1}, {"limit": 1}), ({"rate": "2/s"}, {"limit": 1})],
)
def test_a_task_that_needs_two_busy_limits_gets_its_turn(make, one, other):
    def group_for(*users):
        return lambda user, label, **_: "busy" if user in users else f"own{label}"

    # The users "a" and "b" each keep one of the two limits busy.
    limits = [{**one, "by": group_for("a", "both")}, {**other, "by": group_for("b", "both")}]
    fleet = make(limited=limits)
    send(fleet.limited, 100, "free-a", user="a")
    send(fleet.limited, 100, "free-b", user="b")
    worker, seconds = ScriptWorker(fleet.app), {"a": 3.1, "b": 4.3, "both": 1}

    def join_in(claim):
        if claim.kwargs["user"] == "a" and claim.label == 2:
            send(fleet.limited, 1, "free-both", user="both")

    claims = worker.run(40, slots=16, seconds=lambda claim: seconds[claim.kwargs["user"]], on_start=join_in)
    assert tenants_of(claims)["free-both"] == 1


def test_status_names_a_limit_whose_free_slot_is_kept_for_another_task(make):
    def group_for(*users):
        return lambda user, **_: "busy" if user in users else user

    fleet = make(limited=[{"limit": 1, "by": group_for(user, "both"), "name": user} for user in "ab"])
    worker = ScriptWorker(fleet.app)

    def sent(user):
        return fleet.limited.apply_async(kwargs={"user": user}, tenant=f"free-{user}"), worker.claim(5)

    _, (holds_a,) = sent("a")
    sent("both")
    _, (holds_b,) = sent("b")
    # "both" gets its turn at each limit while the other is taken, so the second keeps its slot for it.
    assert worker.claim(5, [worker.settlement(holds_a)]) == []
    sent("a")
    assert worker.claim(5, [worker.settlement(holds_b)]) == []
    next_b, claims = sent("b")
    status = fleet.status(next_b)
    assert (claims, status.reason, status.limit) == ([], "concurrency", "b")


def test_a_raised_limit_reaches_the_backlog_and_a_cleared_one_leaves_no_wait(make):
    fleet = make(limited=[{"rate": "1/m", "name": "slow"}])
    send(fleet.limited, 1000)
    worker = ScriptWorker(fleet.app)
    assert len(worker.claim(8)) == 1
    fleet.tenancy.set_limit("slow", "100/s")
    claims = worker.run(500, slots=50, seconds=lambda claim: 0.001)
    assert most_in_window(claims, 1) == 100
    assert claims[-1].at - claims[0].at < 6
    assert fleet.tenancy.clear(task="limited") == 499
    send(fleet.limited, 1, label="new")
    (new,) = worker.run(1)
    assert new.label == "new"
    assert new.at - claims[-1].at < 3


def test_a_task_that_costs_more_than_a_lowered_limit_waits_and_blocks_no_other(make):
    fleet = make(limited=[{"rate": "100/s", "name": "tokens", "cost": "tokens"}])
    costly = fleet.limited.delay(tokens=80)
    send(fleet.limited, 2, tokens=1)
    worker = ScriptWorker(fleet.app)
    fleet.tenancy.set_limit("tokens", "10/s")
    assert [claim.kwargs["tokens"] for claim in worker.claim(5)] == [1, 1]
    assert (fleet.status(costly).reason, fleet.status(costly).limit) == ("rate-limit", "tokens")
    fleet.tenancy.set_limit("tokens", None)
    assert [claim.kwargs["tokens"] for claim in worker.run(1)] == [80]


def test_redis_does_the_same_work_a_task_whatever_the_backlog(make):
    def commands_for(backlog):
        fleet = make(tenancy_tiers={"free": {"rate_limit": "10/m"}}, tenancy_key_prefix=f"size{backlog}")
        send(fleet.work, backlog, "free-1")
        worker, before = ScriptWorker(fleet.app), fleet.redis.commands_run()
        worker.run(50, slots=4)
        return fleet.redis.commands_run() - before

    assert commands_for(5000) == pytest.approx(commands_for(100), rel=0.1)


def test_a_wake_up_survives_a_queue_that_no_worker_serves(make):
    fleet = make(limited=[{"rate": "1/s", "name": "shared"}])
    send(fleet.limited, 5, "enterprise-1", queue="orphaned")
    leaving = ScriptWorker(fleet.app, ["orphaned"])
    assert len(leaving.claim(5)) == 1
    leaving.renew(lease=0)
    send(fleet.limited, 3, "free-1")
    assert len(ScriptWorker(fleet.app).run(3)) == 3


def test_an_override_ends_by_itself(make):
    fleet = make()
    fleet.tenancy.override("free-1", rate_limit="1/d", ttl=60)
    send(fleet.work, 3, "free-1")
    first, second, third = ScriptWorker(fleet.app).run(3)
    assert 60 <= second.at - first.at <= third.at - first.at < 60.1


def test_limits_and_leases_hold_when_redis_clock_steps_back(make):
    fleet = make(tenancy_tiers={"free": {"rate_limit": "2/m"}})
    send(fleet.work, 6, "free-1")
    worker = ScriptWorker(fleet.app, lease=600)
    first = worker.claim(5)
    skip_ahead(worker.store, -3600)
    assert (len(first), worker.claim(5)) == (2, [])
    second = worker.run(2, slots=2)
    assert [claim.at - first[0].at for claim in second] == pytest.approx([60.1] * 2, abs=0.005)
    worker.renew()
    assert [fleet.tenancy.status(claim.id).state for claim in first] == ["RUNNING"] * 2


def test_select_tenant_follows_weights_and_pauses(make):
    tenancy = make().tenancy
    assert_shares(Counter(tenancy.select_tenant(WEIGHTS) for _ in range(520)), WEIGHTS, within=0.06)
    tenancy.pause("enterprise-1")
    assert {tenancy.select_tenant(WEIGHTS) for _ in range(30)} == {"free-1", "pro-1"}
    assert tenancy.select_tenant(["enterprise-1"]) is tenancy.select_tenant([]) is None


def test_select_tenant_does_not_starve_a_tenant_behind_newcomers(make):
    tenancy = make().tenancy
    turns = [tenancy.select_tenant([f"free-{number}", "enterprise-1"]) for number in range(200)]
    assert turns.count("enterprise-1") > 80


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_task_that_lost_its_turn_at_a_slow_limit_holds_no_slot_meanwhile(make, cancelled):
    fleet = make(tenancy_tiers={"free": {"concurrency": 1}}, limited=[{"rate": "1/h", "name": "slow"}])
    worker = ScriptWorker(fleet.app)
    send(fleet.limited, 1, "free-b")
    worker.run(1)
    unlucky = fleet.limited.apply_async(tenant="free-a")
    assert worker.claim(4) == []
    send(fleet.work, 1, "free-a")
    send(fleet.limited, 1, "free-b")
    (blocking,) = worker.claim(4)
    skip_ahead(worker.store, 3601)
    assert [claim.tenant for claim in worker.claim(4)] == ["free-b"]
    assert worker.claim(4, [worker.settlement(blocking)]) == []
    if cancelled:
        skip_ahead(worker.store, 3599.5)
        fleet.tenancy.cancel(unlucky.id)
    send(fleet.work, 1, "free-a")
    assert [claim.task for claim in worker.claim(4)] == ["work"]


def test_a_change_of_tier_reaches_lanes_that_wait_at_a_shared_limit(make):
    fleet = make(tenancy_scheduling="strict-priority", limited=[{"rate": "1/s"}])
    for tenant in ("pro-1", "free-1"):
        send(fleet.limited, 20, tenant)
    worker = ScriptWorker(fleet.app)
    assert tenants_of(worker.run(3, slots=4)) == {"pro-1": 3}
    fleet.tenancy.set_tier("free-1", "enterprise")
    assert tenants_of(worker.run(6, slots=4))["free-1"] >= 5


def test_the_resolvers_new_answer_reaches_a_backlog_in_another_queue(make):
    tiers = {"free": {}, "big": {"weight": 9, "queue": "big"}}
    fleet = make(tenancy_tiers=tiers, tenancy_tier_resolver=lambda tenant: "free")
    send(fleet.work, 3, "acme")
    # An answer's age is real time, so on a stopped clock the later answer could seem the older.
    skip_ahead(extension_of(fleet.app).store, 60)
    fleet.make_app(tenancy_tier_resolver=lambda tenant: "big").tasks["work"].apply_async(tenant="acme")
    assert {tier: counts.waiting for tier, counts in fleet.tenancy.queue("celery").tiers.items()} == {"big": 3}


def test_a_countdown_that_ends_after_a_floods_is_not_held_up_by_it(make):
    fleet = make()
    group(fleet.work.s() for _ in range(1000)).apply_async(tenant="free-flood", countdown=100)
    fleet.work.apply_async(tenant="free-quiet", countdown=200)
    worker = ScriptWorker(fleet.app)
    skip_ahead(worker.store, 300)
    assert "free-quiet" in tenants_of(worker.claim(2))


def test_a_change_of_scheduling_reaches_tasks_without_a_tenant(make):
    fleet = make(tenancy_scheduling="strict-priority")
    send(fleet.work, 20)
    send(fleet.work, 100, "pro-1")
    ScriptWorker(fleet.app).renew(lease=0)
    assert tenants_of(ScriptWorker(fleet.make_app(tenancy_scheduling=None)).run(30))[""] >= 4
