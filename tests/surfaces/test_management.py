import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError

from celery_tenancy import ConfigurationError, Draining, NotFound, TenancyError
from tests.harness.internals import stores_text
from tests.harness.processes import until
from tests.harness.simulation import ScriptWorker, skip_ahead


def test_each_state_has_its_own_answer(any_fleet):
    fleet = any_fleet(limited=[{"rate": "1/h", "name": "slow", "by": "user"}], limited_too=[{"limit": 1}])
    tenancy = fleet.tenancy

    def answer(result):
        status = fleet.status(result)
        return status.state, status.reason

    assert tenancy.status("made-up") is None
    completed = fleet.limited.delay(user="secret-api-key-123")
    assert answer(completed) == ("PENDING", "no-worker")
    fleet.worker(size=1)
    fleet.wait_status(completed, "COMPLETED")
    fleet.wait_status(fleet.scripted.delay("fail"), "FAILED")
    retrying = fleet.wait_status(fleet.scripted.delay(["retry", 100]), "SCHEDULED_FOR_RETRY", "countdown")
    assert 50 < retrying.countdown <= 100.01

    running = fleet.limited_too.apply_async([["gate", "never"]], tenant="acme")
    status = fleet.wait_status(running, "RUNNING")
    assert (status.tenant, status.queue, status.task) == ("acme", fleet.app.conf.task_default_queue, "limited_too")
    assert answer(fleet.work.delay()) == ("PENDING", "queued")
    assert answer(fleet.work.apply_async(countdown=100)) == ("SCHEDULED", "countdown")
    assert answer(fleet.limited_too.delay()) == ("PENDING", "concurrency")
    throttled = fleet.status(fleet.limited.delay(user="secret-api-key-123"))
    assert (throttled.reason, throttled.limit, throttled.countdown > 3000) == ("rate-limit", "slow", True)
    assert "key-123" not in throttled.group
    tenancy.pause("sleepy")
    paused = fleet.keyed.delay("sleepy")
    assert answer(paused) == ("PENDING", "paused")
    assert tenancy.cancel(paused.id)
    assert answer(paused) == ("CANCELLED", None)


@pytest.mark.parametrize("scope", ["tenant", "queue", "task"])
def test_a_pause_outlasts_restarts_and_resume_keeps_the_limits(any_fleet, scope):
    fleet = any_fleet(tenancy_tiers={"free": {"rate_limit": "3/h"}})
    queue = fleet.app.conf.task_default_queue
    paused = {scope: {"tenant": "acme", "queue": queue, "task": "keyed"}[scope]}
    results = [fleet.keyed.delay("acme")]
    fleet.tenancy.pause(**paused)
    fleet.worker().stop()
    fleet.worker()
    results += [fleet.keyed.delay("acme") for _ in range(4)]
    until(lambda: fleet.tenancy.queue(queue).held == 5)
    fleet.plain.delay().get(20)
    assert not fleet.history("start", task="keyed")
    fleet.tenancy.resume(**paused)
    fleet.wait("rate_limited")
    assert [event.task for event in fleet.settled()] == ["plain"] + ["keyed"] * 3


def test_clear_ends_all_that_waits_and_touches_no_other_tenant(any_fleet):
    fleet = any_fleet(limited=[{"rate": "1/h"}])
    fleet.worker(size=1)
    fleet.limited.delay().get(20)
    doomed = [fleet.scripted.apply_async([["retry", 100]], tenant="acme")]
    fleet.wait_status(doomed[0], "SCHEDULED_FOR_RETRY")
    running = fleet.work.apply_async(["running"], {"gate": "go"}, tenant="acme")
    fleet.wait_status(running, "RUNNING")
    doomed += [fleet.limited.apply_async(tenant="acme"), fleet.work.apply_async(countdown=100, tenant="acme")]
    joined = chord([fleet.keyed.s("acme") for _ in range(150)], fleet.work.s()).delay()
    other = fleet.keyed.delay("other")
    assert fleet.tenancy.clear(tenant="acme") == 153
    for result in doomed:
        with pytest.raises(TaskRevokedError):
            result.get(20)
        assert fleet.status(result).state == "CANCELLED"
    fleet.open("go")
    assert (running.get(20), other.get(20)[0]) == ("running", "other")
    until(lambda: joined.state == "FAILURE")
    assert isinstance(joined.result, ChordError)
    assert [event.tenant for event in fleet.history("start", task="keyed")] == ["other"]
    fleet.assert_tidy()


def test_cancel_all_aborts_what_runs_too(any_fleet):
    fleet = any_fleet()
    fleet.worker(size=2)
    results = group(fleet.listens.s() for _ in range(5)).delay()
    fleet.wait("start", 2)
    assert fleet.tenancy.cancel_all(task="listens") == 5
    until(lambda: [result.state for result in results] == ["REVOKED"] * 5)
    assert len(fleet.history("start")) == 2


@pytest.mark.parametrize("scope", [{"tenant": "acme"}, {"queue": "celery"}, {"task": "keyed"}])
def test_drain_refuses_new_sends_until_resumed(make_fleet, scope):
    fleet = make_fleet()
    fleet.tenancy.drain(**scope)
    fleet.tenancy.resume(**scope)
    fleet.assert_tidy()
    assert fleet.tenancy.pauses() == []
    fleet.tenancy.drain(**scope)
    with pytest.raises(Draining):
        fleet.keyed.delay("acme")
    fleet.work.apply_async(tenant="other", queue="other")
    fleet.tenancy.resume(**scope)
    fleet.keyed.delay("acme")
    assert fleet.tenancy.tenant("acme").waiting == 1


def test_overrides_go_field_by_field_and_reach_running_workers(any_fleet):
    fleet = any_fleet(tenancy_tiers={"free": {"concurrency": 1, "rate_limit": "3/h"}}, tenancy_lease=600)
    fleet.worker(size=8)
    group(fleet.work.s(gate="never") for _ in range(5)).apply_async(tenant="acme")
    assert len(fleet.settled(running=1)) == 1
    fleet.tenancy.override("acme", concurrency=5)
    fleet.wait("rate_limited")
    assert len(fleet.settled(running=3)) == 3
    fleet.tenancy.override("acme", rate_limit=None)
    fleet.wait("start", 5)
    assert fleet.tenancy.tenant("acme").overrides == {"concurrency": 5, "rate_limit": None}
    fleet.tenancy.remove_override("acme")
    assert fleet.tenancy.tenant("acme").overrides == {}


def test_an_autoscaler_can_tell_runnable_from_held_with_no_worker_alive(make_fleet):
    fleet = make_fleet(tenancy_tiers={"free": {"rate_limit": "1/m"}})
    group(fleet.keyed.s("acme") for _ in range(500)).delay()
    fleet.work.apply_async(countdown=200)
    worker = ScriptWorker(fleet.app)
    worker.settle(*worker.claim(5))
    worker.renew(lease=0)

    def counts():
        queue = fleet.tenancy.queue("celery")
        return queue.waiting, queue.runnable, queue.held, queue.scheduled

    assert counts() == (499, 0, 499, 1)
    assert fleet.redis.client.llen("celery") == 0
    skip_ahead(worker.store, 61)
    assert counts() == (499, 499, 0, 1)
    assert 61 <= fleet.tenancy.queue("celery").oldest_wait < 120
    fleet.tenancy.pause("acme")
    skip_ahead(worker.store, 200)
    assert counts() == (500, 1, 499, 0)


def test_tenants_come_busiest_first_and_in_pages(make_fleet):
    fleet = make_fleet()
    group(fleet.keyed.s(number) for number in range(1, 8) for _ in range(number)).delay()
    fleet.tenancy.set_tier("idle", "pro")
    assert [(each.id, each.waiting) for each in fleet.tenancy.tenants(2, offset=1)] == [("6", 6), ("5", 5)]
    assert [(each.id, each.tier) for each in fleet.tenancy.tenants()][-2:] == [("1", "free"), ("idle", "pro")]
    fleet.tenancy.set_tier(7, "pro")
    assert {tier: each.waiting for tier, each in fleet.tenancy.queue("celery").tiers.items()} == {"free": 21, "pro": 7}


def test_a_queues_retry_settings_serve_tasks_that_have_none(any_fleet, backlog):
    queue = backlog.get("task_default_queue", "celery")
    fleet = any_fleet(tenancy_queues={queue: {"max_retries": 4, "retry_delay": 0.01}})
    fleet.worker()
    assert fleet.scripted.delay(*["fail"] * 4, label="done").get(20) == "done"
    for task, failures in ((fleet.scripted, 5), (fleet.autoretrying, 2)):
        with pytest.raises(KeyError):
            task.delay(*["fail"] * failures).get(20)


def test_pause_on_error_says_which_task_failed(any_fleet, backlog):
    queue = backlog.get("task_default_queue", "celery")
    fleet = any_fleet(tenancy_queues={queue: {"pause_on_error": True, "concurrency": 1}})
    fleet.worker()
    failing = fleet.autoretrying.delay("fail", "fail")
    assert fleet.wait("queue_paused")[0].task_id == failing.id == fleet.tenancy.queue(queue).paused_by
    assert len(fleet.history("start")) == 2
    following = fleet.work.delay("next")
    assert fleet.status(following).reason == "paused"
    fleet.tenancy.resume(queue=queue)
    assert following.get(20) == "next"


def test_records_of_finished_tasks_are_bounded_by_count_and_age(make_fleet):
    fleet = make_fleet(tenancy_status_max=5, tenancy_status_ttl=300, result_backend=None)
    results = list(group(fleet.work.s() for _ in range(400)).delay())
    worker = ScriptWorker(fleet.app)
    worker.run(400, slots=20)
    assert [fleet.status(result) is not None for result in results[-12:]] == [False] * 7 + [True] * 5
    assert not stores_text(fleet.redis.client, results[0].id)
    skip_ahead(worker.store, 301)
    assert fleet.status(results[-1]) is None
    worker.renew()
    assert not stores_text(fleet.redis.client, results[-1].id)


def test_clean(make_fleet):
    fleet = make_fleet()
    worker, clean = ScriptWorker(fleet.app, ["celery", "mail"]), fleet.tenancy.clean
    for queue in ("celery", "mail", "mail"):
        results = [fleet.work.apply_async(queue=queue) for _ in range(4)]
        skip_ahead(worker.store, 100)
        worker.run(4)
    assert (clean(), clean(retention=50, dry_run=True), clean(queue="mail", retention=50)) == (0, 8, 4)
    assert clean(keep=3) == 5
    assert [fleet.status(result) is not None for result in results] == [False, True, True, True]


def test_release_hands_the_backlog_to_plain_celery(make_fleet):
    fleet = make_fleet(tenancy_tiers=None)
    chained = (fleet.add.s(1) | fleet.add.s(2)).apply_async(tenant="acme", compression="zlib")
    fleet.add.apply_async([5], countdown=0.1)
    worker = ScriptWorker(fleet.app)
    with pytest.raises(TenancyError, match="would adopt the tasks again"):
        fleet.tenancy.release()
    worker.renew(lease=0)
    assert fleet.tenancy.release() == fleet.redis.client.llen("celery") == 2
    fleet.assert_tidy()
    fleet.project = "tests.plain_project"
    fleet.worker()
    assert chained.get(20) == 3


@pytest.mark.patch("Control.purge")
def test_control_purge_covers_the_backlog(any_fleet):
    fleet = any_fleet()
    results = [fleet.keyed.delay("acme"), fleet.work.delay(), fleet.plain.delay()]
    fleet.app.control.purge()
    assert [result.state for result in results[:2]] == ["REVOKED"] * 2
    fleet.worker()
    assert fleet.keyed.delay("acme", "after").get(20)
    assert fleet.labels() == ["after"]


def test_bad_input(make_fleet):
    tenancy = make_fleet(limited=[{"rate": "1/s", "name": "vendor"}]).tenancy
    for call, error, message in [
        (lambda: tenancy.set_tier("a", "prro"), NotFound, "Did you mean 'pro'"),
        (lambda: tenancy.pause(queue="celry"), NotFound, "Did you mean 'celery'"),
        (lambda: tenancy.clear(task="wrok"), NotFound, "Did you mean 'work'"),
        (lambda: tenancy.set_limit("vendr", "1/s"), NotFound, "Did you mean 'vendor'"),
        (lambda: tenancy.set_limit("vendor", "soon"), ConfigurationError, "not a rate"),
        (lambda: tenancy.override("a", concurency=1), ConfigurationError, "Did you mean 'concurrency'"),
        (lambda: tenancy.override("a"), ConfigurationError, "needs a value"),
        (tenancy.clear, ConfigurationError, "at least one"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_usage_counts_tasks_that_are_still_running(make_fleet):
    fleet = make_fleet()
    fleet.keyed.delay("slow")
    worker = ScriptWorker(fleet.app)
    worker.claim()
    skip_ahead(worker.store, 600)
    assert fleet.tenancy.tenant("slow").usage == pytest.approx(60, rel=0.01)
