"""Loads on which a scheduler once stalled, could be gamed, or let one tenant hold up the others."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest

from celery_tenancy import BacklogFull, Tenancy
from celery_tenancy.model.outcomes import Died, Postponed, Requeued, Returned
from tests.harness.history import most_in_window
from tests.harness.simulation import ScriptWorker, skip_ahead, stop_clock

from .generate import Dice, flood
from .judge import MOST_COMMANDS
from .real import make_app
from .scenario import Code, Limit, Rate, Scenario, Send, Stream, Task, Terms
from .trial import play_out


@pytest.fixture
def play(redis_server):
    return lambda scenario, *until: play_out(scenario, redis_server, *until)


@pytest.fixture
def app_of(redis_server):
    def app_of(code):
        app = make_app(code, redis_server.url)
        stop_clock(app)
        return app

    return app_of


def send(app, count, tenant="free-1", task="task", **options):
    return [app.tasks[task].apply_async((0, 1), tenant=tenant, **options) for _ in range(count)]


def per_second(limit):
    return Rate(((limit, 1000),))


def longest_wait(played, tenant, since):
    starts = [run.at for run in played.runs if run.job.send.tenant == tenant and run.at > since]
    return max(later - earlier for earlier, later in pairwise([since, *starts, played.now]))


def worker_time(played, since=0):
    used = Counter()
    for run in played.runs:
        used[run.job.send.tenant] += max(min(run.ended_at, played.now) - max(run.at, since), 0)
    return used


def test_three_limits_on_one_task_leave_little_of_the_rate_unspent(play):
    dice = Dice(1)
    limits = {"rate": Limit(per_second(200), priced=True), "cap": Limit(cap=12), "user": Limit(cap=1, by="user")}
    sends = [
        Send(f"free-{n % 20}", "task", dice.one_of(10, 50, 300), user=dice.randrange(200), cost=dice.one_of(1, 2, 5))
        for n in range(2000)
    ]
    code = Code({"free": Terms()}, {"task": Task(tuple(limits))}, limits)
    allowed = sum(each.cost for each in sends) / (0.9 * 200) * 1000
    played = play(Scenario(code, [(["celery"], 16)], [(0, "send", sends)]), allowed)
    assert len(played.runs) == 2000


def spent_within(played, since, until):
    return sum(run.job.send.true_cost for run in played.runs if since <= run.at < until)


@pytest.mark.parametrize("bias", [(-1, 1), (1, 1), (-1, -1)], ids=["either way", "too high", "too low"])
def test_a_smooth_limit_is_spent_though_true_costs_come_late(play, bias):
    dice, limit = Dice(1), Limit(Rate(((2000, 60_000),), "smooth"), priced=True)
    costs = [dice.randint(15, 60) for _ in range(200)]
    sends = [Send("free-1", "task", 3000, cost=true * 3 ** dice.uniform(*bias), true_cost=true) for true in costs]
    code = Code({"free": Terms()}, {"task": Task(("tokens",))}, {"tokens": limit})
    played = play(Scenario(code, [(["celery"], 8)], [(0, "send", sends)]), 180_000)
    assert spent_within(played, 0, 180_000) >= 0.95 * 6000
    assert max(spent_within(played, run.at, run.at + 60_000) for run in played.runs) <= 2000 + 8 * 60


def test_a_smooth_limit_saves_up_no_refund_while_nobody_waits(play):
    code = Code({"free": Terms()}, {"task": Task(("t",))}, {"t": Limit(Rate(((100, 1000),), "smooth"), priced=True)})
    first, small = Send("free-1", "task", 500, cost=90, true_cost=0), Send("free-1", "task", 1, true_cost=1)
    played = play(Scenario(code, [(["celery"], 8)], [(0, "send", [first]), (510, "send", [small] * 20)]))
    assert spent_within(played, 510, 560) <= 6


def test_a_refund_frees_no_room_that_a_later_overrun_needs(play):
    code = Code({"free": Terms()}, {"task": Task(("t",))}, {"t": Limit(per_second(15), priced=True)})
    slow, dear = Send("free-1", "task", 1000, cost=5, true_cost=2), Send("free-1", "task", 50, cost=5, true_cost=15)
    actions = [(0, "send", [slow]), (900, "send", [dear]), (1100, "send", [replace(dear, cost=1)])]
    assert 1900 <= play(Scenario(code, [(["celery"], 8)], actions)).runs[-1].at <= 2100


@pytest.mark.parametrize("algorithm", ["sliding", "fixed"])
def test_a_refund_to_a_window_that_is_over_frees_nothing(play, algorithm):
    code = Code({"free": Terms()}, {"task": Task(("t",))}, {"t": Limit(Rate(((10, 1000),), algorithm), priced=True)})
    slow, full = Send("free-1", "task", 1500, cost=10, true_cost=0), Send("free-1", "task", 1, cost=10)
    played = play(Scenario(code, [(["celery"], 8)], [(0, "send", [slow, full, full])]))
    assert [run.at // 100 for run in played.runs] == [0, 10, 20]


def test_a_newcomer_takes_a_slot_of_a_tenant_that_is_behind_the_queues_clock(play):
    code = Code({"free": Terms(), "pro": Terms(5)}, {"long": Task(preemptible=True), "firm": Task()})
    actions = [
        (0, "send", [Send("free-early", "firm", 20_000)] * 4 + [Send("free-early", "firm", 60_000)]),
        (1, "send", [Send("pro-1", "long", 60_000)] * 3),
        (21_000, "send", [Send("free-new", "firm", 10)]),
    ]
    played = play(Scenario(code, [(["celery"], 4)], actions), 22_500)
    assert played.runs[-2].job.send.tenant == "free-new"


def test_long_tasks_sent_in_batches_gain_nothing(play):
    code = Code({"free": Terms(1), "big": Terms(20)}, {"task": Task()})
    streams = Stream(Send("free-1", "task", 8000), 4, rests=1), Stream(Send("big-1", "task", 100), 12)
    actions = [(0, "stream", stream) for stream in streams]
    used = worker_time(play(Scenario(code, [(["celery"], 4)], actions, horizon=120_000), 120_000))
    assert 0.02 < used["free-1"] / used.total() < 0.1


@pytest.mark.parametrize("brings", ["windows", "countdowns", "expiries", "refiling", "spinners"])
def test_what_one_tenant_brings_comes_out_of_its_own_share(play, brings):
    scenario = flood(Dice(0), 1500, brings)
    scenario.code.tiers["quiet"] = Terms(cap=None if brings == "refiling" else 1)
    since, until = 5000, scenario.horizon - 1
    played = play(replace(scenario, workers=[(["celery"], 4)]), until)
    assert longest_wait(played, "quiet-1", since) < 100
    # It is owed one slot, less the calls to Redis between its tasks.
    assert worker_time(played, since)["quiet-1"] > 0.7 * (until - since)
    assert played.fleet.wire.heaviest <= MOST_COMMANDS


def test_new_code_on_one_queues_worker_does_not_stop_anothers(app_of):
    old = Code({"free": Terms()}, {"task": Task()})
    new = replace(old, tasks={"task": Task(("user",))}, limits={"user": Limit(cap=1, by="user")})
    app = app_of(old)
    webhooks = ScriptWorker(app, ["webhooks"])
    send(app, 3, queue="webhooks")
    skip_ahead(webhooks.store, 1)
    emails = ScriptWorker(make_app(new, app.conf.broker_url), ["emails"])
    send(app, 3, queue="webhooks")
    send(app, 3, queue="emails")
    assert (len(webhooks.claim(8)), len(emails.claim(8))) == (6, 1)


def test_a_workers_settings_reach_only_the_queues_that_it_serves(app_of):
    app = app_of(Code({"free": Terms(rate=per_second(5))}, {"task": Task()}))
    worker = ScriptWorker(app)
    send(app, 30)
    skip_ahead(worker.store, 1)
    stray = ScriptWorker(make_app(Code({}, {"task": Task()}), app.conf.broker_url), ["scratch"])
    starts = worker.run(30, slots=8)
    assert (len(starts), most_in_window(starts, 1), stray.claim()) == (30, 5, [])


@pytest.mark.parametrize("held_by", ["rate", "pause", "countdown"])
def test_tasks_expire_on_time_whatever_holds_them(make_fleet, held_by):
    tier = {"max_backlog": 5, "rate_limit": "1/h" if held_by == "rate" else None}
    fleet = make_fleet(tenancy_tiers={"free": tier})
    stop_clock(fleet.app)
    worker = ScriptWorker(fleet.app)
    fleet.keyed.delay("acme")
    worker.run(1)
    if held_by == "pause":
        fleet.tenancy.pause("acme")
    countdown = 3600 if held_by == "countdown" else None
    results = [fleet.keyed.apply_async(["acme"], expires=10, countdown=countdown) for _ in range(5)]
    assert worker.run(1, within=9) == []
    with pytest.raises(BacklogFull):
        fleet.keyed.delay("acme")
    assert worker.run(1, within=1.2) == []
    assert [result.state for result in results] == ["REVOKED"] * 5
    fleet.keyed.delay("acme")


@pytest.mark.parametrize("outcome", [Requeued(), Returned(), Died(), Postponed(0, None)], ids=repr)
def test_a_second_delivery_is_marked_as_redelivered(app_of, outcome):
    app = app_of(Code({"free": Terms()}, {"task": Task()}))
    worker = ScriptWorker(app)
    send(app, 1)
    (first,) = worker.claim()
    worker.settle(first, outcome)
    (second,) = worker.claim()
    marks = [bool(each.attempt.request.request_dict["delivery_info"]["redelivered"]) for each in (first, second)]
    assert marks == [False, True]


@pytest.mark.parametrize(("outcome", "runs"), [(Requeued(), 1), (Postponed(0, None), 4)], ids=repr)
def test_a_task_that_puts_itself_back_does_not_starve_its_tenants_others(app_of, outcome, runs):
    app = app_of(Code({"free": Terms()}, {"task": Task()}))
    worker, (spinner, other), order = ScriptWorker(app), send(app, 2), []
    for _ in range(runs + 1):
        (claim,) = worker.claim()
        order.append(claim.id)
        worker.settle(claim, outcome)
    assert order == [spinner.id] * runs + [other.id]


def test_serving_two_hundred_queues_costs_redis_little_more_than_serving_one(redis_server):
    def commands_for(queues):
        app = make_app(Code({"free": Terms()}, {"task": Task()}), redis_server.url)
        redis_server.client.flushall()
        stop_clock(app)
        worker = ScriptWorker(app, [f"queue{number}" for number in range(queues)])
        send(app, 400, queue="queue0")
        before = redis_server.commands_run()
        assert len(worker.run(400, slots=4)) == 400
        return redis_server.commands_run() - before

    assert commands_for(200) <= 1.5 * commands_for(1)


def test_only_the_task_that_kills_its_worker_fails(app_of):
    app = app_of(Code({"free": Terms()}, {"task": Task()}))
    tenancy, (killer, *others) = Tenancy(app), [send(app, 1, f"free-{number}")[0] for number in range(8)]
    for _ in range(12):
        worker = ScriptWorker(app, lease=30)
        for _ in range(10):
            skip_ahead(worker.store, 6)
            worker.renew()
        while (claims := worker.claim(8)) and killer.id not in [claim.id for claim in claims]:
            worker.claim(0, [worker.settlement(claim) for claim in claims])
        worker.driver.kill(worker.worker)
    assert [tenancy.status(each.id).state for each in (killer, *others)] == ["FAILED"] + ["COMPLETED"] * 7
