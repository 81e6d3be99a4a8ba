"""Floods of tiny tasks on real workers, while something else goes on."""

import itertools
import random
import time
from collections import Counter, defaultdict

import pytest
from celery import group, signals

import celery_tenancy as ct
from tests.harness.processes import until
from tests.harness.proxy import LossyProxy


def add_tasks(project):
    def body(self, label, how=None, key=None):
        project.note("ran", label=label, key=key)
        if how == "fail":
            raise KeyError("planned")
        if how == "retry" and not self.request.retries:
            raise self.retry(countdown=0)
        if how == "slow":
            time.sleep(0.07)
        if how == "gate":
            project.note("stuck")
            while not project.is_open("gate"):
                time.sleep(0.005)

    project.task(name="tiny", base=ct.TenantTask, bind=True)(body)
    if project.config.get("tenancy_backlog") != "broker":
        project.task(name="in_order", base=ct.TenantTask, bind=True, ordered=ct.Ordered(by="key"))(body)
    project.task(name="ordinary", bind=True)(body)
    if project.config.get("hears"):
        signals.task_received.connect(lambda request, **_: project.note("received", id=request.id), weak=False)


@pytest.fixture
def make(make_fleet):
    return lambda **config: make_fleet(extend=f"{__name__}:add_tasks", result_backend=None, **config)


def flood(fleet, count, how=lambda number: None, tenant=None):
    return group(fleet.tiny.s(number, how(number)) for number in range(count)).apply_async(tenant=tenant)


def labels_in_the_end(fleet):
    until(lambda: not any(queue.waiting or queue.running for queue in fleet.tenancy.queues()), "the flood's end")
    return fleet.labels("ran")


def test_a_long_task_in_a_flood_holds_up_no_other(make, pool):
    # The lease is so long that no renewal helps.
    fleet = make(tenancy_lease=3000)
    flood(fleet, 800, lambda number: "gate" if number == 500 else None)
    fleet.worker(pool=pool, size=1, level="WARNING")
    fleet.wait("stuck")
    until(lambda: [(each.running, each.waiting) for each in fleet.tenancy.queues()] == [(1, 299)], "the others' return")
    fleet.open("gate")
    assert labels_in_the_end(fleet) == list(range(800))
    fleet.assert_tidy()


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_newcomers_long_tasks_leave_a_flood_some_slots(make, pool):
    fleet = make(tenancy_tier_resolver="tests.project:tier_from_name")
    flood(fleet, 4000, tenant="enterprise-1")
    fleet.worker(pool=pool, size=8, level="WARNING")
    fleet.wait("ran", 300)
    flood(fleet, 20, lambda number: "gate", tenant="free-1")
    until(lambda: not fleet.tenancy.tenant("enterprise-1").waiting, "the flood's end")
    fleet.open("gate")


def test_a_task_that_went_back_is_received_once(make):
    fleet = make()
    flood(fleet, 1000, lambda number: "slow" if number % 200 == 150 else None)
    fleet.worker(pool="threads", size=1, level="WARNING", hears=True)
    labels_in_the_end(fleet)
    assert Counter(Counter(event.id for event in fleet.history("received")).values()) == {1: 1000}


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_lost_replies_lose_and_repeat_nothing(make, cleanup, redis_server, pool):
    fleet, proxy, calls = make(), cleanup(LossyProxy(redis_server)), itertools.count()
    flood(fleet, 1500, lambda number: "slow" if number % 300 == 299 else None)
    proxy.loses = lambda request: b"EVALSHA" in request and next(calls) % 7 == 6
    fleet.worker(pool=pool, size=3, level="WARNING", tenancy_redis_url=proxy.url)
    assert sorted(labels_in_the_end(fleet)) == list(range(1500))
    assert proxy.lost


@pytest.mark.parametrize(("pool", "options"), [("prefork", ["--max-tasks-per-child=150"]), ("solo", ["-E"])])
def test_a_mixed_flood_outlasts_a_deploy(make, pool, options):
    fleet, chance, calls, runs = make(), random.Random(1), defaultdict(list), Counter()
    for number in range(900):
        name = chance.choices(["tiny", "in_order", "ordinary"], [60, 35, 2])[0]
        how = chance.choices([None, "fail", "retry", "slow"], [300, 2, 2, 1])[0]
        key = f"key{number % 21}" if name == "in_order" else None
        calls[f"tenant{number % 3}"].append(getattr(fleet, name).s(number, how, key))
        runs[number] = 2 if how == "retry" else 1
    for tenant, signatures in calls.items():
        group(signatures).apply_async(tenant=tenant)
    first = fleet.worker(*options, pool=pool, size=3, level="WARNING")
    fleet.wait("ran", 300)
    first.stop()
    assert not any(queue.running for queue in fleet.tenancy.queues())
    fleet.worker(*options, pool=pool, size=3, level="WARNING")
    fleet.wait("ran", runs.total())
    assert Counter(labels_in_the_end(fleet)) == runs
    for key in range(21):
        labels = fleet.labels("ran", key=f"key{key}")
        assert labels == sorted(labels)
