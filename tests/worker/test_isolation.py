"""One bad task or worker harms nothing else."""

import os
import signal

import psutil
import pytest
from billiard.exceptions import WorkerLostError
from celery import group

from celery_tenancy import InvalidTask
from celery_tenancy.app.extension import extension_of
from celery_tenancy.store import clock
from celery_tenancy.store.messages import Envelope
from tests.harness.history import most_at_once
from tests.harness.processes import until
from tests.harness.servers import RedisServer
from tests.worker.faulty import FAULTY


@pytest.mark.parametrize(
    ("pool", "victim"),
    [("prefork", "self"), ("prefork", "parent"), ("threads", "self"), ("gevent", "self"), ("solo", "self")],
)
def test_a_poison_task_among_a_thousand_fails_alone(make_fleet, pool, victim):
    fleet = make_fleet(extend=FAULTY, tenancy_lease=1, task_store_errors_even_if_ignored=True)
    poison = fleet.poison.apply_async([victim], tenant="vandal")
    # These run for as long as the poison does, so they are beside it whenever they are allowed to be.
    for number in range(3):
        fleet.work.apply_async([number, 0.3], tenant=f"neighbour{number}", link_error=fleet.errback.s())
    for tenant in range(10):
        numbers = range(3 + tenant, 1000, 10)
        group(fleet.work.s(number).set(ignore_result=True) for number in numbers).apply_async(tenant=f"t{tenant}")
    workers = [fleet.worker(pool=pool, wait=False)]

    def is_over():
        if not workers[-1].alive:
            workers.append(fleet.worker(pool=pool, wait=False))
        return poison.ready() and not any(queue.waiting or queue.running for queue in fleet.tenancy.queues())

    until(is_over, "every task to end", timeout=180, pause=0.05)
    assert isinstance(poison.result, WorkerLostError)
    assert set(fleet.labels("end")) == set(range(1000))
    assert {fleet.tenancy.status(event.id).state for event in fleet.history("start", task="work")} == {"COMPLETED"}
    assert not fleet.history("errback")


def test_a_plain_task_does_not_start_beside_a_suspect(make_fleet):
    fleet = make_fleet(other={"max_deliveries": 2}, tenancy_lease=1)
    doomed = fleet.worker()
    fleet.other.delay("suspect", gate="cleared")
    fleet.work.delay("neighbour", gate="killed")
    fleet.wait("start", 2)
    doomed.kill()
    fleet.open("killed")
    reaper = fleet.worker("-Q", "elsewhere")
    until(lambda: not fleet.tenancy.queue("celery").running, "the lease to run out")
    reaper.stop()
    worker = fleet.worker(tenancy_lease=600)
    fleet.wait("start", 2, label="suspect")
    plain = fleet.plain.delay("plain")
    worker.wait_for_log(f"plain[{plain.id}] received")
    # The loop has come round again by the time that it has answered twice.
    for _ in range(2):
        assert plain.id not in fleet.wait_active(worker)
    assert "plain" not in fleet.labels()
    fleet.open("cleared")
    assert plain.get(30) == "plain"


def test_a_message_that_cannot_be_unpacked_fails_alone(make_fleet, monkeypatch):
    fleet = make_fleet(tenancy_tiers={"free": {"concurrency": 1}})
    with monkeypatch.context() as patch:
        patch.setattr(Envelope, "pack", lambda *_: b"\xc1")
        damaged = fleet.work.apply_async(tenant="acme")
    following = fleet.work.apply_async(["next"], tenant="acme")
    fleet.worker()
    assert following.get(30) == "next"
    with pytest.raises(InvalidTask, match="cannot be unpacked"):
        damaged.get(30)
    assert fleet.status(damaged).state == "FAILED"
    fleet.assert_tidy()


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_worker_that_hangs_on_its_broker_keeps_only_what_it_runs(make_fleet, cleanup, tmp_path, redis_server, pool):
    broker = cleanup(RedisServer(tmp_path))
    fleet = make_fleet(
        extend=FAULTY,
        broker_url=broker.url,
        tenancy_redis_url=redis_server.url,
        tenancy_tiers={"free": {"concurrency": 1}},
        tenancy_lease=2,
    )
    hung = fleet.worker("-E", "--heartbeat-interval=1", pool=pool)
    fleet.work.apply_async(["runs on"], {"gate": "thawed"}, tenant="a")
    fleet.work.apply_async(["ends"], {"gate": "frozen"}, tenant="b")
    fleet.work.apply_async(["a's next"], tenant="a")
    fleet.work.apply_async(["b's next"], tenant="b")
    expected = ["runs on", "ends", "a's next", "b's next", "sent meanwhile"]
    if pool == "prefork":
        fleet.work.apply_async(["is killed"], {"gate": "killed"}, tenant="c")
        expected += ["is killed"] * 2
    until(lambda: len(fleet.wait_active(hung)) == (3 if pool == "prefork" else 2))
    broker.signal(signal.SIGSTOP)
    try:
        fresh = fleet.worker(broker_url=redis_server.url)
        hung.wait_for_log("has stalled", timeout=20)
        for event in fleet.history("start", label="is killed"):
            os.kill(event.pid, signal.SIGKILL)
        fleet.open("killed")
        fleet.open("frozen")
        fleet.work.apply_async(["sent meanwhile"], tenant="d")
        taken_over = fleet.wait("start", len(expected) - 1, timeout=20)[
            len(fleet.history("start", host=hung.hostname)) :
        ]
        assert {event.host for event in taken_over} == {fresh.hostname}
        assert "a's next" not in fleet.labels()
    finally:
        broker.signal(signal.SIGCONT)
    fleet.open("thawed")
    fleet.assert_tidy()
    assert sorted(fleet.labels()) == sorted(expected)
    assert "lease ran out" not in hung.log()


def lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("victim", ["group", "worker", "child", "task"])
def test_a_tasks_subprocess_dies_with_it(make_fleet, victim):
    fleet = make_fleet(extend=FAULTY, tenancy_lease=1)
    worker = fleet.worker(pool="prefork", size=1)
    result = fleet.spawns.delay("go")
    (spawned,) = fleet.wait("spawned")
    if victim == "task":
        fleet.wait_active(worker)
        result.revoke(terminate=True)
    else:
        os.kill({"group": -worker.pid, "worker": worker.pid, "child": spawned.pid}[victim], signal.SIGKILL)
    try:
        until(lambda: not lives(spawned.child), "the subprocess to die", timeout=10)
    finally:
        fleet.open("go")


def test_sigterm_to_the_group_spares_subprocesses(make_fleet):
    fleet = make_fleet(extend=FAULTY)
    worker = fleet.worker(pool="prefork", size=1)
    fleet.spawns.delay()
    awaited = fleet.spawns.delay("go")
    left_running, _ = fleet.wait("spawned", 2)
    try:
        os.killpg(worker.pid, signal.SIGTERM)
        worker.wait_for_log("Warm shutdown")
        fleet.open("go")
        assert (worker.popen.wait(60), awaited.get(20)) == (0, 0)
        assert lives(left_running.child)
    finally:
        fleet.open("never")


@pytest.mark.parametrize(
    ("option", "task"),
    [("--max-tasks-per-child=1", "work"), ("--max-memory-per-child=150000", "grows")],
)
def test_a_task_is_admitted_only_for_a_child_that_is_up(make_fleet, option, task):
    fleet = make_fleet(extend=FAULTY, child_seconds=1.5, worker_proc_alive_timeout=60)
    for number in range(4):
        fleet.app.tasks[task].delay(number)
    fleet.worker(option, pool="prefork", size=2)
    starts = fleet.wait("start", 4)
    assert len({event.pid for event in starts}) == 4
    # By then its process had been through its slow start.
    ups = {event.pid: event.at for event in fleet.history("child up")}
    assert [event.label for event in starts if event.admitted < ups[event.pid]] == []


def test_an_autoscaled_pool_grows_from_nothing_to_its_maximum(make_fleet):
    fleet = make_fleet()
    fleet.worker("--autoscale=5,0", pool="prefork")
    results = [fleet.work.delay(number, gate="go") for number in range(7)]
    fleet.wait("start", 5)
    fleet.open("go")
    assert [result.get(30) for result in results] == list(range(7))
    assert most_at_once(fleet.history()) == 5


@pytest.mark.damages_store("it is given a later format")
def test_a_worker_stops_when_a_later_release_has_migrated_the_store(make_fleet):
    fleet = make_fleet(tenancy_lease=1)
    worker = fleet.worker()
    store = extension_of(fleet.app).store
    fleet.redis.client.hset(f"{store.prefix}meta", "format", 99)
    assert worker.popen.wait(30) == 1
    assert worker.log().count("This worker stops") == 1


def test_workers_that_disagree_for_an_hour_say_so(make_fleet):
    fleet = make_fleet(limited=[{"rate": "5/s", "name": "api"}], tenancy_lease=1)
    workers = [fleet.worker(), fleet.worker(limited=[{"rate": "9/s", "name": "api"}])]

    def levels():
        return [finding.level for finding in fleet.tenancy.doctor() if "disagree" in finding.problem]

    assert until(levels) == ["warning"]
    assert "disagree" not in workers[0].log()
    clock.advance(extension_of(fleet.app).store, 3700)
    until(lambda: levels() == ["error"])
    workers[0].wait_for_log("and have for over an hour")
