import os
import signal
import threading

import pytest
from celery import Celery, chord, group
from celery.exceptions import ChordError, TaskRevokedError

from celery_tenancy import AbortableTask, Aborted, AbortSignal, InvalidCheckpoint
from tests.harness.foreign import run_without_package
from tests.harness.processes import until


def assert_revoked(fleet, result):
    with pytest.raises(TaskRevokedError):
        result.get(20)
    assert result.state == "REVOKED"
    fleet.wait_status(result, "CANCELLED")


def test_a_revoke_reaches_its_own_task_and_no_other(any_fleet, pool):
    fleet = any_fleet()
    fleet.worker(pool=pool)
    victim = fleet.listens.delay(gate="go")
    fleet.wait("start")
    others = [fleet.listens.delay(gate="go") for _ in range(3)]
    fleet.wait("start", 1 if pool == "solo" else 4)
    victim.revoke()
    assert_revoked(fleet, victim)
    others.append(fleet.listens.delay(gate="go"))
    fleet.wait("start", 2 if pool == "solo" else 5)
    fleet.open("go")
    assert [result.get(20) for result in others] == [None] * 4
    assert [(event.id, event.reason) for event in fleet.wait("fired")] == [(victim.id, "revoked")]
    assert [(event.task_id, event.reason) for event in fleet.history("task_aborted")] == [(victim.id, "revoked")]
    fleet.assert_tidy()


@pytest.mark.parametrize("how", ["group", "stamp", "command line", "foreign", "foreign stamp", "cancel"])
def test_every_kind_of_revoke_reaches_running_and_waiting_tasks(any_fleet, how):
    fleet = any_fleet()
    fleet.worker(pool="solo")
    tasks = group(fleet.listens.s("spin"), fleet.listens.s("spin"))
    tasks.stamp(batch="b-1")
    results = tasks.delay()
    ids = [result.id for result in results]
    fleet.wait("start")
    if how == "group":
        results.revoke()
    elif how == "stamp":
        fleet.app.control.revoke_by_stamped_headers({"batch": "b-1"})
    elif how == "command line":
        fleet.cli("control", "--timeout", "0.1", "revoke", *ids)
    elif how == "foreign":
        run_without_package(fleet, f"app.control.revoke({ids!r})")
    elif how == "foreign stamp":
        run_without_package(fleet, "app.control.revoke_by_stamped_headers({'batch': ['b-1']})")
    else:
        assert all(map(fleet.tenancy.cancel, reversed(ids)))
    for result in results:
        assert_revoked(fleet, result)
    assert len(fleet.history("start")) == 1


def test_a_revoke_holds_with_no_worker_up(any_fleet):
    fleet = any_fleet()
    revoked = fleet.work.delay("revoked")
    revoked.revoke()
    chained = (fleet.work.si("first") | fleet.work.si("revoked before it was sent")).delay()
    chained.revoke()
    assert_revoked(fleet, revoked)
    assert not fleet.tenancy.cancel(revoked.id)
    fleet.worker(size=1)
    assert_revoked(fleet, chained)
    assert fleet.work.delay("last").get(20) == "last"
    assert fleet.labels() == ["first", "last"]
    fleet.assert_tidy()


@pytest.mark.parametrize("running", [True, False])
def test_a_revoke_ends_the_chain_or_chord(any_fleet, running):
    fleet = any_fleet()
    in_chain, in_chord = fleet.listens.si().set(task_id="a"), fleet.listens.si().set(task_id="b")
    chained = (in_chain | fleet.work.si("next")).on_error(fleet.errback.s()).delay()
    joined = chord([in_chord | fleet.work.si("next"), fleet.work.si("sibling")], fleet.work.si("callback")).delay()
    if running:
        fleet.worker()
        fleet.wait("start", 2, task="listens")
    fleet.app.control.revoke(["a", "b"])
    if not running:
        fleet.worker()
    with pytest.raises(TaskRevokedError):
        chained.get(20)
    with pytest.raises((ChordError, TaskRevokedError)):
        joined.get(20)
    until(lambda: (chained.state, joined.state) == ("REVOKED", "FAILURE"))
    assert fleet.labels(task="work") == ["sibling"]
    assert not fleet.history("errback")


def test_the_result_does_not_read_revoked_while_the_task_runs(any_fleet):
    fleet = any_fleet()
    fleet.workers(2)
    result = fleet.listens.delay("stubborn")
    fleet.wait("start")
    assert len(fleet.app.control.revoke(result.id, reply=True, limit=2, timeout=20)) == 2
    fleet.wait("fired")
    assert (result.state, fleet.status(result).state) == ("PENDING", "RUNNING")
    fleet.open("heed")
    assert_revoked(fleet, result)


@pytest.mark.parametrize("results", [True, False])
def test_the_signal_never_clears_and_a_task_that_returns_has_finished(make_fleet, results):
    fleet = make_fleet(**({} if results else {"result_backend": None}))
    fleet.worker(pool="prefork", size=1)
    result = fleet.listens.delay("progress", gate="go")
    fleet.wait("seen", 2)
    result.revoke()
    fleet.wait("seen", 10, aborted=True)
    fleet.open("go")
    fleet.wait_status(result, "COMPLETED")
    seen = [event.aborted for event in fleet.history("seen")]
    assert seen == sorted(seen)


def test_a_revoked_task_is_not_retried(any_fleet):
    fleet = any_fleet()
    fleet.worker()
    result = fleet.scripted.delay(["gate", "go", "then retry"])
    fleet.wait("start")
    result.revoke()
    fleet.open("go")
    assert_revoked(fleet, result)
    assert len(fleet.history("start")) == 1


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_terminate_still_works_and_frees_the_slots(any_fleet, pool):
    fleet = any_fleet(tenancy_tiers={"free": {"concurrency": 1}})
    worker = fleet.worker(pool=pool, size=2)
    fleet.wait_listening(worker)
    result = fleet.work.apply_async(["deaf", 60], tenant="acme")
    fleet.wait("start")
    following = fleet.work.apply_async(["next"], tenant="acme")
    result.revoke(terminate=True)
    assert_revoked(fleet, result)
    assert following.get(20) == "next"
    assert fleet.labels() == ["deaf", "next"]
    fleet.assert_tidy()
    assert [event.terminated for event in fleet.wait("task_revoked")] == [True]


def test_a_coroutine_is_cancelled(make_fleet):
    fleet = make_fleet()
    fleet.worker(pool="prefork", size=1)
    result = fleet.listens.delay("coroutine")
    fleet.wait("start")
    result.revoke()
    assert_revoked(fleet, result)


@pytest.mark.parametrize("whole_group", [False, True])
def test_after_sigterm_a_task_resumes_elsewhere_from_its_checkpoint(any_fleet, pool, whole_group):
    fleet = any_fleet()
    leaving = fleet.worker(pool=pool, size=1)
    result = fleet.listens.apply_async(["checkpoints", "go"], link_error=fleet.errback.s())
    fleet.wait("page", 5)
    (os.killpg if whole_group else os.kill)(leaving.pid, signal.SIGTERM)
    assert leaving.popen.wait(30) == 0
    last_page = fleet.history("page")[-1].page
    fleet.worker()
    resumed = fleet.wait("start", 2)[1]
    assert (resumed.checkpoint, resumed.retries) == (last_page, 0)
    fleet.open("go")
    assert result.get(20) is None
    assert [event.reason for event in fleet.history("task_aborted")] == ["shutdown"]
    assert not fleet.history("errback")
    fleet.assert_tidy()


def test_an_interrupted_task_goes_to_the_head_and_other_workers_see_nothing(make_fleet):
    fleet = make_fleet()
    fleet.worker(size=1)
    bystander = fleet.listens.delay(gate="go")
    fleet.wait("start")
    leaving = fleet.worker(size=1)
    interrupted = fleet.listens.delay(gate="go")
    fleet.wait("start", 2)
    behind = fleet.listens.delay(gate="go")
    leaving.stop()
    fleet.open("go")
    assert [result.get(20) for result in (bystander, interrupted, behind)] == [None] * 3
    assert [event.id for event in fleet.history("start")][2:] == [interrupted.id, behind.id]


def test_a_task_that_outlasts_the_lease_in_warm_shutdown_keeps_it_and_hears_a_cancel(make_fleet, pool):
    fleet = make_fleet(tenancy_lease=1)
    leaving = fleet.worker(pool=pool, size=1)
    result = fleet.listens.delay("stubborn")
    fleet.wait("start")
    fleet.worker()
    leaving.signal(signal.SIGTERM)
    assert fleet.wait("fired")[0].reason == "shutdown"
    fleet.work.apply_async(countdown=3).get(20)
    fleet.open("heed")
    run_without_package(fleet, f"app.control.revoke({result.id!r})")
    assert_revoked(fleet, result)
    assert len(fleet.history("start", task="listens")) == 1
    assert leaving.popen.wait(30) == 0


@pytest.mark.parametrize("how", ["checkpoints", "stubborn"])
@pytest.mark.patch("controller.wait_for_soft_shutdown")
def test_soft_shutdown_signals_first_and_loses_nothing(make_fleet, how):
    fleet = make_fleet(worker_soft_shutdown_timeout=1)
    leaving = fleet.worker(pool="prefork", size=2)
    result = fleet.listens.delay(how, gate="go")
    fleet.wait("start")
    fleet.wait_active(leaving)
    leaving.signal(signal.SIGQUIT)
    assert fleet.wait("fired")[0].reason == "shutdown"
    leaving.popen.wait(30)
    assert fleet.status(result).state == "PENDING"
    fleet.open("go")
    fleet.worker()
    assert result.get(20) is None


@pytest.mark.parametrize("redis_up", [True, False])
def test_each_of_100_greenlets_sees_its_own_shutdown(make_fleet, redis_up):
    fleet = make_fleet(result_backend=None)
    worker = fleet.worker(pool="gevent", size=100)
    results = group(fleet.listens.s() for _ in range(100)).delay()
    fleet.wait("start", 100)
    if not redis_up:
        fleet.redis.crash()
    worker.signal(signal.SIGTERM)
    assert {event.task_id for event in fleet.wait("task_aborted", 100, reason="shutdown")} == {r.id for r in results}
    assert "BlockingSwitchOutError" not in worker.log()
    if redis_up:
        assert worker.popen.wait(30) == 0
        assert fleet.tenancy.queue("celery").waiting == 100


def test_the_signal_by_itself():
    abort, called = AbortSignal(), threading.Event()
    abort.add_callback(lambda: 1 / 0)
    abort.add_callback(called.set)
    abort.raise_if_aborted()
    assert (abort.wait(0), abort.aborted, abort.reason) == (False, False, None)
    for reason in ("shutdown", "revoked", "shutdown"):
        abort.fire(reason)
    assert called.wait(10)
    assert (abort.wait(), abort.reason) == (True, "revoked")
    late = []
    abort.add_callback(lambda: late.append(True))
    assert late
    with pytest.raises(Aborted, match="revoked"):
        abort.raise_if_aborted()


@pytest.mark.parametrize(
    ("value", "cause"), [("x" * 2**20, "1 MiB"), (object(), "cannot be serialized as json")], ids=["large", "odd"]
)
def test_a_bad_checkpoint_is_refused(value, cause):
    @Celery(set_as_current=False).task(base=AbortableTask, bind=True, shared=False)
    def saves(self):
        self.checkpoint(value)

    with pytest.raises(InvalidCheckpoint, match=cause):
        saves()
