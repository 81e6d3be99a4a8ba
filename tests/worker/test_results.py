"""A task's result is right, and is stored, whatever goes wrong around it."""

import signal
from types import SimpleNamespace

import pytest
from celery import Celery, chord, group, states
from celery.app.task import Context
from kombu.exceptions import OperationalError

from celery_tenancy.compat.chords import part_script
from celery_tenancy.tasks.outages import make_insistent
from tests.harness.processes import until
from tests.harness.proxy import LossyProxy
from tests.harness.servers import RedisServer
from tests.worker.faulty import FAULTY


def test_a_member_that_finishes_twice_counts_once(make_fleet):
    fleet = make_fleet(extend=FAULTY, tenancy_lease=1)
    frozen = fleet.worker(size=1)
    members = [fleet.varies.si("go"), fleet.work.si("second"), fleet.work.si("third", gate="last")]
    joined = chord(members, fleet.echo.s()).delay()
    fleet.wait("start")
    frozen.signal(signal.SIGSTOP)
    fleet.worker()
    fleet.wait("start", 2, task="varies")
    fleet.open("go")
    until(joined.parent[0].ready)
    frozen.signal(signal.SIGCONT)
    frozen.wait_for_log("succeeded")
    fleet.open("last")
    assert joined.get(30) == ["run 2", "second", "third"]


@pytest.fixture(params=["ordered", "unordered", "counter"])
def members(request, redis_server):
    """A chord of three whose members are reported by hand."""
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.result_backend = "cache+memory://" if request.param == "counter" else redis_server.url
    app.conf.result_backend_transport_options = {"result_chord_ordered": request.param == "ordered"}
    app.set_current()
    calls, backend = [], app.backend

    def nothing(*_):
        pass

    member, callback = (app.task(name=name, shared=False)(nothing) for name in ("member", "callback"))
    callback.apply_async = lambda args, *_, **options: calls.append(args[0])
    header, body = group(member.s() for _ in range(3)).freeze(), callback.s()
    body.freeze()
    backend.apply_chord((header.id, header.results), body)
    backend.set_chord_size(header.id, 3)
    make_insistent(backend)

    def finish(index, value):
        done = Context(id=header.results[index].id, group=header.id, group_index=index, chord=body)
        backend.mark_as_done(done.id, value, request=done)

    yield SimpleNamespace(finish=finish, calls=calls, backend=backend, id=header.id)
    if hasattr(backend, "result_consumer"):
        backend.result_consumer.cancel_for = lambda task_id: None


def test_repeats_before_and_after_the_join_change_nothing(members):
    for index, value in [(0, 0), (0, "again"), (1, 1), (1, 1), (2, 2), (2, "late")]:
        members.finish(index, value)
    assert members.calls == [[0, 1, 2]]


@pytest.mark.parametrize("members", ["ordered"], indirect=True)
def test_a_last_member_that_died_before_the_callback_sends_it_when_it_runs_again(members, monkeypatch):
    def die(*_, **__):
        raise SystemExit

    members.finish(0, 0)
    members.finish(1, 1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(members.backend, "_unpack_chord_result", die)
        members.finish(2, 2)
    if part_script(members.backend):
        members.backend.client.pexpire(members.backend.get_key_for_group(members.id, ".c"), 500)
    members.finish(2, 2)
    assert members.calls == [[0, 1, 2]]


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_warm_shutdown_waits_to_report(make_fleet, cleanup, redis_server, pool):
    proxy = cleanup(LossyProxy(redis_server))
    fleet = make_fleet(other={"max_deliveries": 1}, tenancy_lease=60)
    worker = fleet.worker(pool=pool, broker_url=proxy.url)
    result = fleet.other.apply_async(["done"], {"gate": "away"})
    fleet.wait("start")
    proxy.refuse()
    fleet.open("away")
    assert result.get(20) == "done"
    worker.signal(signal.SIGTERM)
    worker.wait_for_log("Waiting to report 1 task")
    proxy.admit()
    worker.popen.wait(60)
    assert fleet.status(result).state == "COMPLETED"


def test_a_cold_shutdown_ends_the_wait_to_report(make_fleet, cleanup, redis_server):
    proxy = cleanup(LossyProxy(redis_server))
    fleet = make_fleet(tenancy_lease=1)
    worker = fleet.worker(tenancy_redis_url=proxy.url)
    fleet.work.delay(gate="away")
    fleet.wait("start")
    proxy.refuse()
    fleet.open("away")
    worker.signal(signal.SIGTERM)
    worker.wait_for_log("Waiting to report")
    worker.signal(signal.SIGQUIT)
    worker.popen.wait(30)


def test_a_stored_success_stays_one_though_its_process_then_dies(make_fleet):
    fleet = make_fleet(extend=FAULTY)
    worker = fleet.worker(pool="prefork", size=1)
    member = fleet.dies_once_stored.s().on_error(fleet.errback.s())
    joined = chord([member, fleet.add.s(1)], fleet.echo.s()).delay()
    assert joined.get(30) == [7, 1]
    fleet.assert_tidy()
    worker.stop()
    assert fleet.status(joined.parent[0]).state == "COMPLETED"
    assert not fleet.history("errback")
    assert "failed: WorkerLostError" not in worker.log()


def test_a_task_finishes_though_redis_comes_back_empty(make_fleet):
    fleet = make_fleet(tenancy_lease=1, task_ignore_result=True)
    worker = fleet.worker()
    (fleet.listens.si("checkpoints", gate="go") | fleet.work.si("link")).delay()
    fleet.wait("page")
    fleet.redis.crash()
    fleet.redis.start()
    until(lambda: fleet.tenancy.queue("celery").workers, "the worker to register again")
    fleet.work.apply_async(["some renewals later"], countdown=1)
    fleet.wait("end", label="some renewals later")
    fleet.open("go")
    until(lambda: fleet.history("end", label="link") or fleet.history("fired"))
    assert not fleet.history("fired")
    assert "lease ran out" not in worker.log()


def test_a_task_sent_under_a_running_ones_id_has_its_own_checkpoint(make_fleet):
    fleet = make_fleet()
    fleet.worker()
    fleet.listens.apply_async(["checkpoints", "go"], task_id="twice")
    fleet.wait("page", 3)
    fleet.listens.apply_async(["checkpoints", "go"], task_id="twice")
    starts = fleet.wait("start", 2)
    fleet.open("go")
    assert [event.checkpoint for event in starts] == [None, None]
    fleet.assert_tidy()


def test_a_chord_too_big_for_redis_is_refused_whole(make_fleet):
    fleet = make_fleet()
    fleet.redis.client.config_set("maxmemory", "20mb")
    with pytest.raises(OperationalError, match="full"):
        chord([fleet.work.si(f"{number:10000}") for number in range(4000)], fleet.echo.s()).delay()
    fleet.redis.client.config_set("maxmemory", 0)
    assert sum(queue.waiting for queue in fleet.tenancy.queues()) == 0
    fleet.assert_tidy()


def test_a_limit_outlasts_the_eviction_of_keys_that_expire(make_fleet):
    fleet = make_fleet(limited=[{"rate": "3/h"}], task_ignore_result=True)
    client = fleet.redis.client
    fleet.worker()
    for _ in range(3):
        fleet.limited.delay()
    fleet.wait("end", 3)
    fleet.assert_tidy()
    client.config_set("maxmemory-policy", "volatile-lru")
    client.config_set("maxmemory", 1)
    until(lambda: not client.info("keyspace")["db0"]["expires"], "all that can be evicted to go")
    client.config_set("maxmemory", 0)
    fleet.limited.delay()
    assert len(fleet.settled()) == 3


def test_on_a_full_redis_results_are_stored_and_clear_works(make_fleet):
    fleet = make_fleet(task_track_started=True)
    worker = fleet.worker(size=1)
    fleet.tenancy.pause("paused")
    cleared = (fleet.work.si("x" * 100_000) | fleet.work.si()).apply_async(tenant="paused")
    first = fleet.work.delay("first", gate="full")
    joined = chord([fleet.add.s(1), fleet.add.s(2)], fleet.echo.s()).delay()
    fleet.wait("start")
    fleet.redis.client.config_set("maxmemory", 1)
    assert fleet.tenancy.clear("paused") == 1
    fleet.open("full")
    until(joined.ready, "the chord", timeout=20)
    assert (first.result, joined.result, cleared.state) == ("first", [1, 2], states.REVOKED)
    assert "Redis is full" in worker.log()
    fleet.redis.client.config_set("maxmemory", 0)


def test_a_full_result_backend_holds_up_neither_clear_nor_shutdown(make_fleet, cleanup, tmp_path):
    results = cleanup(RedisServer(tmp_path))
    fleet = make_fleet(result_backend=results.url, tenancy_lease=1)
    joined = chord([fleet.add.s(1), fleet.add.s(2)], fleet.echo.s()).delay()
    cleared = fleet.work.apply_async(tenant="gone")
    results.client.config_set("maxmemory", 1)
    assert fleet.tenancy.clear("gone") == 1
    worker = fleet.worker(pool="prefork", size=1)
    worker.wait_for_log("is full, so add")
    assert worker.stop(30) == 0
    results.client.config_set("maxmemory", 0)
    fleet.worker()
    assert joined.get(30) == [1, 2]
    until(lambda: cleared.state == states.REVOKED)


def test_a_large_result_is_not_stored_past_the_limit(make_fleet):
    fleet = make_fleet(extend=FAULTY)
    fleet.worker(size=1)
    fleet.work.delay(gate="full")
    large = fleet.large.delay()
    fleet.wait("start")
    fleet.redis.client.config_set("maxmemory", 1)
    fleet.open("full")
    until(large.ready, "the failure")
    fleet.redis.client.config_set("maxmemory", 0)
    assert (large.state, "maxmemory" in str(large.result)) == (states.FAILURE, True)
