"""Short tasks are claimed before there are slots for them. Nothing but the speed may show it."""

from collections import Counter
from types import SimpleNamespace

import pytest
from celery import group

import celery_tenancy as ct
from celery_tenancy.model.outcomes import Postponed
from celery_tenancy.store import work
from celery_tenancy.worker import attempts
from tests.harness.history import most_in_window
from tests.harness.simulation import ScriptWorker, skip_ahead, stop_clock

SHORT = 0.001


def add_tasks(project):
    def nothing(label=None):
        pass

    def task(name, **options):
        project.task(name=name, base=ct.TenantTask, **options)(nothing)

    task("short")
    task("once", max_deliveries=1)
    if project.config.get("tenancy_backlog") != "broker":
        task("unique", unique=ct.Unique())
        task("preemptible", preemptible=True)
    task("daily", limits=[ct.RateLimit("1000000/day")])
    task("smooth", limits=[ct.RateLimit("100000/s", algorithm="smooth")])
    task("capped", limits=[ct.ConcurrencyLimit(8)])
    task("roomy", limits=[ct.RateLimit("100000/s"), ct.ConcurrencyLimit(1000)])
    task("rated", limits=[ct.RateLimit("400/s")])


@pytest.fixture
def make(make_fleet):
    def make(**config):
        fleet = make_fleet(
            extend=f"{__name__}:add_tasks",
            tenancy_tier_resolver="tests.project:tier_from_name",
            result_backend=None,
            **config,
        )
        stop_clock(fleet.app)
        return fleet

    return make


def send(task, count, tenant="free-1", **options):
    group(task.s(number).set(**options) for number in range(count)).apply_async(tenant=tenant)


def eager_worker(fleet):
    worker = ScriptWorker(fleet.app)
    worker.node.dispatcher.ahead.is_enabled = True
    return worker


def in_full_swing(fleet, worker, slots=2):
    """Returns the attempts that are running, once the worker has ended many short ones with no time passing."""
    claims = worker.claim(slots)
    for _ in range(30):
        claims = worker.claim(slots, [worker.settlement(claim, seconds=SHORT) for claim in claims])
    return claims


def running(fleet):
    return sum(queue.running for queue in fleet.tenancy.queues())


@pytest.mark.parametrize("name", ["short", "roomy"])
def test_many_short_tasks_share_a_call(make, name):
    fleet = make()
    send(getattr(fleet, name), 600)
    worker = eager_worker(fleet)
    claims = worker.run(600, slots=4, seconds=lambda claim: SHORT)
    assert [claim.label for claim in claims] == list(range(600))
    assert len({claim.ticket.partition(".")[0] for claim in claims}) < 600 / 4 / 3
    fleet.assert_tidy()


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in ("once", "unique", "preemptible", "daily", "smooth", "capped")]
    + [("short", {"expires": 10**7})],
)
def test_a_task_that_could_be_harmed_waits_in_redis(make, name, options):
    fleet = make()
    send(fleet.short, 60)
    send(getattr(fleet, name), 50, **options)
    worker = eager_worker(fleet)
    claims = in_full_swing(fleet, worker)
    assert {claim.task for claim in claims} == {name}
    assert len(worker.node.dispatcher.ahead.claims) == 0


def test_a_queue_that_pauses_on_an_error_has_none_ahead(make):
    fleet = make(tenancy_queues={"celery": {"pause_on_error": True}})
    send(fleet.short, 200)
    assert len(in_full_swing(fleet, eager_worker(fleet))) == running(fleet) == 2


@pytest.mark.parametrize("why", ["time", "shutdown", "RetryAfter", "pause"])
def test_those_that_cannot_start_go_back_as_they_were(make, why):
    fleet = make()
    send(fleet.short, 200)
    worker = eager_worker(fleet)
    first, second = in_full_swing(fleet, worker)
    assert running(fleet) > 10
    if why == "shutdown":
        worker.renew(lease=0)
    elif why == "pause":
        fleet.tenancy.pause("free-1")
        worker.claim(0)
        fleet.tenancy.resume("free-1")
    elif why == "time":
        skip_ahead(worker.store, 0.06)
        worker.claim(0)
    else:
        assert worker.claim(0, [worker.settlement(first, Postponed(1, None), SHORT)]) == []
        skip_ahead(worker.store, 0.002)
    put_back = {"shutdown": [first, second], "RetryAfter": [first]}.get(why, [])
    assert running(fleet) == 2 - len(put_back)
    others = ScriptWorker(fleet.app).claim(20)
    assert [claim.label for claim in others[len(put_back) :]] == list(range(62, 82 - len(put_back)))
    assert sum(claim.attempt.request.delivery_info["redelivered"] for claim in others) == len(put_back)


def before_each_reply(monkeypatch, act):
    def claimed(*args, original=work.claimed):
        reply = original(*args)
        act(reply)
        return reply

    monkeypatch.setattr(work, "claimed", claimed)


def test_those_on_their_way_do_not_overtake_those_that_go_back(make, monkeypatch):
    fleet = make()
    send(fleet.short, 300)
    worker, gone_back = eager_worker(fleet), []
    ahead = worker.node.dispatcher.ahead

    def give_back(reply):
        if reply.short and ahead.claims and not gone_back:
            gone_back.extend(ahead.claims)
            ahead.give_back()

    before_each_reply(monkeypatch, give_back)
    assert [claim.label for claim in worker.run(300, seconds=lambda claim: SHORT)] == list(range(300))
    assert gone_back


def test_none_is_overtaken_while_they_go_back_in_several_calls(make, monkeypatch):
    fleet = make()
    send(fleet.short, 200)
    worker = eager_worker(fleet)
    claims = in_full_swing(fleet, worker)
    monkeypatch.setattr(attempts, "PAGE", 4)
    skip_ahead(worker.store, 0.06)
    following = worker.claim(2, [worker.settlement(claim, seconds=SHORT) for claim in claims])
    assert [claim.label for claim in following] == [62, 63]


@pytest.mark.parametrize("round_trip", [20, 100])
def test_many_share_a_call_far_from_redis_too(make, monkeypatch, round_trip):
    fleet = make()
    send(fleet.short, 600)
    worker, calls = eager_worker(fleet), []

    def travel(reply):
        calls.append(reply)
        worker.driver.clock.move_to(worker.driver.clock.now + round_trip)

    before_each_reply(monkeypatch, travel)
    labels, claims = [], worker.claim(1)
    while claims:
        labels += [claim.label for claim in claims]
        claims = worker.claim(1, [worker.settlement(claim, seconds=SHORT) for claim in claims])
    assert labels == list(range(600))
    assert len(calls) < 600 / 10


def test_waiting_in_the_worker_is_not_charged_as_worker_time(make):
    fleet, seconds = make(), {"free-quick": SHORT, "free-slow": 0.2}
    send(fleet.short, 5000, "free-quick")
    send(fleet.short, 100, "free-slow")
    claims = eager_worker(fleet).run(4000, slots=8, seconds=lambda claim: seconds[claim.tenant])
    counts = Counter(claim.tenant for claim in claims)
    assert counts["free-slow"] * 0.2 == pytest.approx(counts["free-quick"] * SHORT, rel=0.3)


def test_weights_share_a_flood(make):
    fleet = make()
    send(fleet.short, 1000, "free-1")
    send(fleet.short, 3000, "pro-1")
    counts = Counter(claim.tenant for claim in eager_worker(fleet).run(3000, slots=4, seconds=lambda claim: SHORT))
    assert counts["free-1"] == pytest.approx(500, rel=0.1)


def test_a_task_that_turns_out_long_pays_as_it_goes(make):
    fleet = make()
    send(fleet.short, 200, "free-long")
    worker = eager_worker(fleet)
    in_full_swing(fleet, worker)
    for _ in range(2):
        skip_ahead(worker.store, 60)
        worker.renew()
        if not fleet.tenancy.tenant("free-other").waiting:
            send(fleet.short, 200, "free-other")
    assert {claim.tenant for claim in ScriptWorker(fleet.app).run(20, seconds=lambda claim: 1)} == {"free-other"}


def test_a_late_start_does_not_break_a_rate(make):
    fleet = make()
    send(fleet.rated, 1000)
    worker = eager_worker(fleet)
    claims = in_full_swing(fleet, worker)
    starts, clock = [SimpleNamespace(at=worker.now)] * 62, worker.driver.clock
    skip_ahead(worker.store, 0.049)
    worker.claim(0, [worker.settlement(claim, seconds=SHORT) for claim in claims])
    assert len(worker.node.dispatcher.ahead.claims) > 10
    worker.run(
        900,
        slots=200,
        seconds=lambda claim: 0,
        on_start=lambda claim: starts.append(SimpleNamespace(at=clock.now / 1000)),
    )
    assert most_in_window(starts, 1) == 400


def test_those_that_go_back_get_their_charge_back(make):
    fleet = make()
    send(fleet.rated, 500)
    worker = eager_worker(fleet)
    in_full_swing(fleet, worker)
    assert running(fleet) > 10
    skip_ahead(worker.store, 0.06)
    worker.claim(0)
    assert len(ScriptWorker(fleet.app).claim(500)) == 400 - 62


def test_a_clear_reaches_them(make):
    fleet = make()
    send(fleet.short, 200)
    worker = eager_worker(fleet)
    in_full_swing(fleet, worker)
    fleet.tenancy.clear("free-1")
    worker.claim(0)
    assert (fleet.tenancy.tenant("free-1").waiting, running(fleet)) == (0, 2)


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("tiny_first", [0, 8])
def test_long_tasks_that_pass_for_short_do_not_take_the_pool(make, is_enabled, tiny_first):
    fleet = make()
    send(fleet.short, 3000, "enterprise-1")
    worker = eager_worker(fleet) if is_enabled else ScriptWorker(fleet.app)
    short, long = in_full_swing(fleet, worker, slots=8), []
    send(fleet.short, tiny_first)
    group(fleet.short.s("long") for _ in range(20)).apply_async(tenant="free-1")
    for _ in range(200):
        skip_ahead(worker.store, SHORT)
        claims = worker.claim(8 - len(long), [worker.settlement(claim, seconds=SHORT / 5) for claim in short])
        long += [claim for claim in claims if claim.label == "long"]
        short = [claim for claim in claims if claim.label != "long"]
    # A quarter of the pool, and one more before those two start to pay.
    assert 1 <= len(long) <= 3


def test_a_tenant_of_tiny_tasks_that_is_just_behind_does_not_get_every_free_slot(make):
    fleet = make()
    for tenant in ("free-1", "free-2"):
        send(fleet.short, 20, tenant)
    worker = ScriptWorker(fleet.app)
    first, second = worker.claim(2)
    worker.settle(first, seconds=SHORT / 10)
    skip_ahead(worker.store, 3 * SHORT)
    worker.settle(second, seconds=SHORT / 10)
    assert Counter(claim.tenant for claim in worker.claim(8)) == {"free-1": 4, "free-2": 4}
