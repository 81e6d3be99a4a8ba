import pytest
from celery import chain, chord
from celery.exceptions import Reject

from celery_tenancy import NotFound, RateLimit, RetryAfter, TenancyError
from celery_tenancy.surfaces.metrics import TenancyCollector


@pytest.fixture
def broken():
    return {"now": True}


def flaky(shop, broken, **options):
    @shop.task(bind=True, **options)
    def deliver(self, account, value=0, error="ValueError"):
        if broken["now"]:
            self.checkpoint("page 7")
            raise {"ValueError": ValueError, "KeyError": KeyError, "Reject": Reject}[error](f"no {value}"[:50])
        return [value, self.last_checkpoint, self.request.retries]

    return deliver


@pytest.mark.parametrize("value", [1, "x" * 100_000], ids=["small", "large"])
def test_a_replay_is_a_new_task_that_resumes_from_the_checkpoint_once(shop, broken, value):
    deliver, fleet = flaky(shop, broken, autoretry_for=[ValueError], max_retries=1), shop.open()
    sent = deliver.apply_async(("acme", value), expires=200)
    assert len(fleet.run(throw=False, duration=300)) == 2
    (failed,) = fleet.tenancy.failed("acme", error="ValueError", since="1h")
    assert (failed.id, failed.task, failed.error_text) == (sent.id, "deliver", f"no {value}"[:50])
    assert "in deliver" in failed.traceback
    broken["now"] = False
    again = fleet.tenancy.replay(sent.id)
    with pytest.raises(NotFound):
        fleet.tenancy.replay(sent.id)
    assert [run.id for run in fleet.run()] == [again.id] != [sent.id]
    assert again.get() == [value, "page 7", 0]
    assert fleet.tenancy.failed() == []


def test_failures_are_grouped_and_repaired_by_filter(shop, broken):
    deliver, fleet = flaky(shop, broken), shop.open()
    for value in range(60):
        deliver.delay("acme", value, "KeyError" if value % 3 else "Reject")
    deliver.delay("globex", 0, "KeyError")
    fleet.run(throw=False)
    tenancy, broken["now"] = fleet.tenancy, False
    assert [(each.error, each.count) for each in tenancy.failure_groups("acme")] == [("KeyError", 40), ("Reject", 20)]
    first = tenancy.failed("acme")
    both = first + tenancy.failed("acme", after=first.next)
    assert [each.argsrepr.split(", ")[1] for each in both] == [str(value) for value in reversed(range(60))]
    assert tenancy.replay_all("acme", error="KeyError", dry_run=True) == 40
    assert tenancy.replay_all("acme", error="KeyError") == 40
    assert tenancy.replay_all("acme", error="KeyError") == 0
    assert tenancy.discard_all("acme") == 20
    assert [run.args[1] for run in fleet.run()] == [value for value in range(60) if value % 3]
    assert [each.tenant for each in tenancy.failed()] == ["globex"]


def test_a_replay_carries_on_its_chain_and_leaves_its_chord(shop, broken):
    deliver = flaky(shop, broken)
    after = shop.task(name="after", tenant_key=None)(lambda value: value)
    fleet = shop.open()
    linked = chain(deliver.s("acme", 1), after.s())()
    chord([deliver.s("acme", 2), after.s(3)], after.s())()
    fleet.run(throw=False, duration=5)
    broken["now"] = False
    assert fleet.tenancy.replay_all(task="deliver") == 2
    runs = fleet.run(duration=5)
    assert [run.id for run in runs if run.name == "after"] == [linked.id]
    assert shop.app.AsyncResult(linked.id).get(timeout=5) == [1, "page 7", 0]


def test_a_flood_pushes_out_only_its_own_failures(make_shop, broken):
    shop = make_shop(tenancy_failed_bytes="100 kB")
    deliver, fleet = flaky(shop, broken), shop.open()
    quiet = deliver.delay("quiet")
    flood = [deliver.delay("flood", "x" * 2000) for _ in range(100)]
    fleet.run(throw=False)
    kept = [each.id for each in fleet.tenancy.failed("flood", limit=100)]
    assert 5 < len(kept) < 50
    assert kept == [each.id for each in reversed(flood)][: len(kept)]
    assert fleet.tenancy.failure(quiet.id)
    fleet.advance("15d")
    assert fleet.tenancy.failed() == []


def test_keep_failed_false_keeps_no_text(shop, broken):
    deliver, fleet = flaky(shop, broken, keep_failed=False), shop.open()
    sent = deliver.delay("acme", "secret")
    fleet.run(throw=False)
    failed = fleet.tenancy.failure(sent.id)
    assert (failed.error, failed.can_replay) == ("ValueError", False)
    assert "secret" not in repr(failed)
    with pytest.raises(TenancyError, match="not kept"):
        fleet.tenancy.replay(sent.id)


def test_usage_counts_every_run_by_tenant_task_and_day(shop):
    @shop.task(bind=True, limits=[RateLimit("1000/m", name="tokens", cost="size")])
    def ask(self, account, size):
        if size == 5 and not self.retry_after_count:
            raise RetryAfter(1)
        assert size != 7

    fleet = shop.open()
    for account, size in [("acme", 5), ("acme", 7), ("a:b", 1)]:
        ask.delay(account, size)
    fleet.run(throw=False, duration=5)
    fleet.advance("1d")
    ask.delay("acme", 2)
    fleet.run()
    rows = [(row.tenant, row.runs, row.failures, row.costs["tokens"]) for row in fleet.tenancy.usage()]
    assert rows == [("a:b", 1, 0, 1), ("acme", 3, 1, 17), ("acme", 1, 0, 2)]
    assert [row.day for row in fleet.tenancy.usage("acme", since=fleet.now.date())] == [fleet.now.date()]


def test_a_usage_ttl_of_zero_counts_nothing(make_shop, broken):
    shop = make_shop(tenancy_usage_ttl=0)
    deliver, fleet = flaky(shop, broken), shop.open()
    deliver.delay("acme")
    assert fleet.run(throw=False)
    assert fleet.tenancy.usage(since="1d") == []


def test_waiting_for_a_limit_is_timed_apart_from_waiting_for_a_worker(shop):
    ping = shop.task(name="ping", limits=[RateLimit("1/m", algorithm="fixed")])(lambda account: None)
    fleet = shop.open()
    ping.delay("acme"), ping.delay("acme")
    fleet.advance(4)
    fleet.run(duration=70)
    (timings,) = fleet.tenancy.timings()
    assert (timings.starts, round(timings.worker_wait.total), round(timings.limit_wait.total)) == (2, 4, 60)
    assert [row.starts for row in fleet.tenancy.activity()] == [1, 1]
    samples = {
        sample.name: sample.value for family in TenancyCollector(shop.app).collect() for sample in family.samples
    }
    assert samples["celery_tenancy_run_seconds_count"] == 2
