"""Sharing a worker with ordinary tasks, Celery's pool options, and rolling deploys."""

import signal

import pytest
from celery import Celery, group

from tests.harness.history import most_at_once
from tests.harness.processes import Process, celery_command, until


@pytest.mark.parametrize("config", [{}, {"worker_disable_prefetch": True}])
def test_ordinary_tasks_and_ours_share_the_pool(make_fleet, pool, config):
    fleet = make_fleet(task_ignore_result=True, **config)
    group(task.s(seconds=0.02) for task in (fleet.plain, fleet.work) for _ in range(60)).delay()
    fleet.worker(pool=pool, size=2)
    first_half = [event.task for event in fleet.wait("start", 120, timeout=90)][:60]
    assert 15 <= first_half.count("plain") <= 45
    fleet.wait("end", 120)
    assert most_at_once(fleet.history()) == (1 if pool == "solo" else 2)


def test_ordinary_tasks_give_their_slot_back_however_they_end(make_fleet):
    fleet = make_fleet()
    fleet.worker(pool="prefork", size=1)
    fleet.plain.apply_async(["hard", 30], time_limit=0.2)
    fleet.plain.apply_async(["soft", 30], soft_time_limit=0.2)
    fleet.plain.apply_async(["expired"], expires=0.1)
    fleet.plain_add.delay("not", "numbers")
    assert fleet.plain.apply_async(["last"], countdown=0.1).get(20) == "last"
    assert fleet.work.delay("ours").get(20) == "ours"


def test_long_tasks_among_tiny_ones_leave_no_slot_idle(any_fleet, pool):
    fleet, size = any_fleet(task_ignore_result=True), 1 if pool == "solo" else 8
    long_ones = size - 1
    group(
        fleet.work.s(gate="go" if number % 20 == 19 and number // 20 >= 15 - long_ones else None)
        for number in range(300)
    ).delay()
    group(fleet.work.s("after") for _ in range(100)).delay()
    fleet.worker(pool=pool, size=size, level="WARNING")
    fleet.wait("end", 400 - long_ones)
    fleet.open("go")
    fleet.wait("end", 400)
    assert most_at_once(fleet.history()) == size
    fleet.assert_tidy()


def test_autoscale_grows_for_the_backlog(any_fleet):
    fleet = any_fleet()
    fleet.worker("--autoscale", "4,1", pool="prefork")
    result = group(fleet.work.s(gate="go") for _ in range(6)).apply_async(tenant="acme")
    fleet.wait("start", 4)
    assert fleet.tenancy.tenant("acme").running == 4
    fleet.open("go")
    result.get(20)
    assert most_at_once(fleet.history()) == 4


def test_children_are_recycled_and_new_ones_hear_aborts(any_fleet):
    fleet = any_fleet()
    fleet.worker("--max-tasks-per-child", 1, pool="prefork", size=2)
    assert group(fleet.work.s(number) for number in range(6)).delay().get(60) == list(range(6))
    result = fleet.listens.delay()
    fleet.wait("start", 7)
    result.revoke()
    fleet.wait("fired")
    assert len({event.pid for event in fleet.history("start")}) == 7


def test_an_idle_worker_is_woken_when_another_is_full(make_fleet):
    fleet = make_fleet(tenancy_lease=600)
    fleet.workers(3, size=1)
    group(fleet.work.s(gate="go") for _ in range(3)).apply_async(countdown=0.2)
    assert len({event.host for event in fleet.wait("start", 3)}) == 3


def test_a_solo_worker_in_an_ordinary_task_passes_its_wake_up_on(make_fleet):
    fleet = make_fleet(tenancy_lease=600)
    fleet.worker(pool="solo")
    fleet.plain.delay(gate="never")
    fleet.wait("start")
    fleet.worker()
    assert fleet.work.delay("ours").get(20) == "ours"


def test_a_task_that_one_worker_does_not_know_stays_for_one_that_does(make_fleet):
    fleet = make_fleet(newer=True, tenancy_lease=600)
    fleet.worker(newer=False)
    newer = fleet.newer.apply_async(["newer"], tenant="acme")
    assert fleet.work.apply_async(["known"], tenant="acme").get(20) == "known"
    assert fleet.status(newer).reason == "no-worker"
    assert any("knows the task 'newer'" in finding.problem for finding in fleet.tenancy.doctor())
    fleet.worker()
    assert newer.get(20) == "newer"
    assert group(fleet.newer.s(number) for number in range(20)).delay().get(20) == list(range(20))
    fleet.assert_tidy()


def test_the_policy_that_appeared_last_wins_while_it_has_a_worker(make_fleet):
    fleet = make_fleet(tenancy_tiers={"free": {"concurrency": 1}})
    fleet.worker(size=8)
    group(fleet.work.s(gate="first") for _ in range(3)).apply_async(tenant="acme")
    assert len(fleet.settled(running=1)) == 1
    newer = fleet.worker(tenancy_tiers={"free": {"concurrency": 3}})
    fleet.wait("start", 3)
    fleet.worker()
    assert any("disagree on tiers" in finding.problem for finding in fleet.tenancy.doctor())
    waiting = fleet.work.apply_async(tenant="acme")
    fleet.open("first")
    waiting.get(20)
    newer.stop()
    results = [fleet.work.apply_async(kwargs={"gate": "never"}, tenant="acme") for _ in range(2)]
    until(lambda: [fleet.status(result).reason for result in results] == [None, "concurrency"])


def test_the_worker_keeps_its_tasks_when_the_broker_connection_drops(make_fleet):
    fleet = make_fleet()
    worker = fleet.worker(pool="prefork", size=2)
    group(fleet.work.s(number, 0.005) for number in range(300)).apply_async(ignore_result=True)
    for count in (20, 150):
        fleet.wait("end", count)
        fleet.redis.client.client_kill_filter(_type="normal")
    fleet.wait("end", 300, timeout=60)
    assert sorted(fleet.labels()) == list(range(300))
    assert worker.alive


@pytest.mark.patch("WorkController.setup_includes")
def test_tasks_that_come_only_from_include(cleanup, tmp_path, redis_server):
    (tmp_path / "bare.py").write_text(f"import celery\napp = celery.Celery(broker={redis_server.url!r})")
    (tmp_path / "included.py").write_text(
        "import bare, celery_tenancy\n@bare.app.task(base=celery_tenancy.AbortableTask)\ndef hello(): print('it ran')"
    )
    command = celery_command("bare", "worker", "-I", "included", "-P", "solo", "--without-mingle")
    worker = cleanup(Process(command, tmp_path / "worker.log", cwd=tmp_path))
    Celery(broker=redis_server.url, set_as_current=False).send_task("included.hello")
    worker.wait_for_log("it ran")


def test_a_cold_shutdown_does_not_repeat_a_task_that_may_run_only_once(make_fleet):
    fleet = make_fleet(other={"max_deliveries": 1})
    worker = fleet.worker(pool="prefork", size=1)
    result = fleet.other.delay(gate="never")
    fleet.wait("start")
    fleet.wait_active(worker)
    worker.signal(signal.SIGQUIT)
    worker.popen.wait(30)
    assert (fleet.status(result).state, result.state) == ("FAILED", "FAILURE")
