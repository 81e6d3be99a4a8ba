"""Short tasks that wait in the broker are admitted before there are slots for them, too."""

import itertools
from collections import Counter

import pytest

from celery_tenancy.app.extension import extension_of
from celery_tenancy.broker_backlog import source
from celery_tenancy.worker import attempts
from tests.conftest import rabbit
from tests.harness.processes import until
from tests.harness.proxy import LossyProxy
from tests.harness.simulation import LONG_LEASE, ScriptWorker, skip_ahead, stop_clock
from tests.worker import test_ahead, test_floods
from tests.worker.test_ahead import SHORT, eager_worker, in_full_swing, running, send
from tests.worker.test_floods import flood, labels_in_the_end

on_each_broker = pytest.mark.parametrize("backlog", ["broker", rabbit("classic"), rabbit("quorum")], indirect=True)


@pytest.fixture
def fleet(make_fleet):
    config = {"result_backend": None, "tenancy_backlog": "broker", "tenancy_status_ttl": 1}
    config["tenancy_tier_resolver"] = "tests.project:tier_from_name"
    fleet = make_fleet(extend=f"{test_ahead.__name__}:add_tasks", **config)
    stop_clock(fleet.app)
    return fleet


@pytest.fixture
def deliver(fleet):
    def deliver(worker, tier, most):
        queue = extension_of(fleet.app).queues.declaration(f"celery.{tier}")(connection.default_channel)
        for message in itertools.islice(iter(queue.get, None), most):
            message.tenancy_queue = queue.name
            worker.node.broker.receive(message)

    with fleet.app.connection() as connection:
        yield deliver


@pytest.fixture
def supplied_worker(fleet, deliver, monkeypatch):
    """Makes a worker to which the broker has delivered the free tier's messages."""

    def make(most=None):
        worker = eager_worker(fleet)
        monkeypatch.setattr(source, "time", worker.driver.clock)
        deliver(worker, "free", most)
        return worker

    return make


def test_many_share_a_call(fleet, supplied_worker):
    send(fleet.short, 300)
    claims = supplied_worker().run(300, slots=2, seconds=lambda claim: SHORT)
    assert [claim.label for claim in claims] == list(range(300))
    assert len({claim.at for claim in claims}) < 300 / 6


@pytest.mark.parametrize("name", ["once", "daily", "capped"])
def test_one_that_could_be_harmed_waits_for_a_slot(fleet, supplied_worker, name):
    send(fleet.short, 60)
    send(getattr(fleet, name), 20)
    send(fleet.short, 60)
    claims = in_full_swing(fleet, supplied_worker())
    assert [(claim.task, claim.label) for claim in claims] == [(name, 0), (name, 1)]
    assert running(fleet) == 2


@pytest.mark.parametrize("page", [64, 4])
def test_those_that_cannot_start_keep_their_places(fleet, supplied_worker, monkeypatch, page):
    send(fleet.short, 200)
    worker = supplied_worker()
    claims = in_full_swing(fleet, worker)
    assert running(fleet) > 10
    monkeypatch.setattr(attempts, "PAGE", page)
    skip_ahead(worker.store, 0.06)
    following = worker.claim(2, [worker.settlement(claim, seconds=SHORT) for claim in claims])
    assert running(fleet) == 2
    assert [claim.label for claim in following] == [62, 63]
    assert not any(claim.attempt.request.delivery_info.get("redelivered") for claim in following)


def test_a_clear_reaches_them_for_good(fleet, supplied_worker):
    send(fleet.short, 200)
    worker = supplied_worker()
    claims = in_full_swing(fleet, worker)
    assert running(fleet) > 10
    fleet.tenancy.clear("free-1")
    worker.claim(0, [worker.settlement(claim, seconds=SHORT) for claim in claims])
    # Their status is forgotten before their messages are looked at again.
    skip_ahead(worker.store, 2)
    worker.renew()
    assert worker.claim(2) == []


def test_a_flood_leaves_room_for_what_waits_in_redis(make_fleet, fleet, supplied_worker):
    send(fleet.short, 600)
    worker = supplied_worker()
    claims = in_full_swing(fleet, worker)
    in_redis = make_fleet(extend=f"{test_ahead.__name__}:add_tasks", result_backend=None)
    send(in_redis.once, 1)
    started = worker.claim(2, [worker.settlement(claim, seconds=SHORT) for claim in claims])
    worker.claim(0, [worker.settlement(claim, seconds=SHORT) for claim in started])
    started += worker.run(150, slots=2, seconds=lambda claim: SHORT)
    assert "once" in {claim.task for claim in started}


def test_a_small_prefetch_does_not_even_out_the_weights(fleet, supplied_worker, deliver):
    send(fleet.short, 400, "free-1")
    send(fleet.short, 600, "pro-1")
    worker = supplied_worker(16)
    deliver(worker, "pro", 16)
    claims = worker.run(
        600, slots=4, seconds=lambda claim: SHORT, on_start=lambda claim: deliver(worker, claim.tier, 1)
    )
    tiers = Counter(claim.tier for claim in claims)
    assert tiers["pro"] / tiers["free"] == pytest.approx(5, rel=0.15)


def test_one_whose_end_a_dead_worker_had_yet_to_report_has_not_failed(fleet, supplied_worker):
    send(fleet.short, 200)
    worker = supplied_worker()
    claims, ids = in_full_swing(fleet, worker), []
    while not ids:
        claims = worker.claim(2, [worker.settlement(claim, seconds=SHORT) for claim in claims])
        ids = [claim.id for claim in claims if claim.attempt.is_ahead]
        assert claims
    for claim in claims:
        worker.settlement(claim, seconds=SHORT)()
    heir = ScriptWorker(fleet.app)
    for _ in range(4):
        skip_ahead(worker.store, LONG_LEASE / 2)
        heir.renew()
        assert "FAILED" not in {getattr(fleet.tenancy.status(each), "state", None) for each in ids}
    assert running(fleet) == 0


@pytest.fixture
def real_fleet(any_fleet):
    return any_fleet(extend=f"{test_floods.__name__}:add_tasks", result_backend=None)


@on_each_broker
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_a_flood_with_long_tasks_outlasts_a_deploy_and_lost_replies(real_fleet, cleanup, redis_server, pool):
    fleet, proxy, calls = real_fleet, cleanup(LossyProxy(redis_server)), itertools.count()
    flood(fleet, 700, lambda number: "slow" if number % 100 == 99 else None)
    proxy.loses = lambda request: b"EVALSHA" in request and next(calls) % 17 == 16
    options = "--prefetch-multiplier", 20
    first = fleet.worker(*options, pool=pool, size=2, level="WARNING", tenancy_redis_url=proxy.url)
    fleet.wait("ran", 250)
    first.stop()
    until(lambda: not running(fleet), "the first worker's tasks to be given back")
    fleet.worker(*options, pool=pool, size=2, level="WARNING")
    assert Counter(labels_in_the_end(fleet)) == Counter(range(700))
    assert proxy.lost
