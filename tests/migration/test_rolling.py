"""Deploys in which the previous release's real workers and senders run beside this one's."""

import signal
from collections import Counter
from datetime import datetime, timezone

import pytest

from celery_tenancy import BacklogFull, Draining, RateLimiter, RateLimitError
from celery_tenancy.app.extension import extension_of
from celery_tenancy.migration import jobs
from celery_tenancy.migration import old as format_1
from celery_tenancy.migration.upgrade import Upgrade
from celery_tenancy.model.errors import FormatError
from celery_tenancy.model.references import reference
from tests.conftest import TIERS
from tests.harness.history import most_at_once
from tests.harness.processes import PATIENCE, until
from tests.harness.simulation import ScriptWorker

from .conftest import finish
from .dumps import OLD
from .release import OldError

pytestmark = pytest.mark.upgrade

BY_NAME = {"tenancy_tier_resolver": "tests.project:tier_from_name"}


def left_to_move(fleet):
    return format_1.job_count(extension_of(fleet.app).store)


def hosts(events):
    return {each.host[:3] for each in events}


def test_a_deploy_under_load_loses_nothing_and_breaks_no_limit(both, backlog):
    tiers = {**TIERS, "free": {"weight": 1, "concurrency": 2}}
    limits = {"limited": [{"limit": 3, "name": "cap"}], "limited_too": [{"rate": "25/h", "name": "budget"}]}
    fleet, old = both(**BY_NAME, **limits, **{**backlog, "tenancy_max_countdown": 1}, tenancy_tiers=tiers)
    old("tenancy.pause('pro-paused')\nwork.apply_async(tenant='pro-paused')")
    sent = []

    def send():
        """A round from each release, of which some is still under way when it returns."""
        sent.extend(old("[work.apply_async([0, 0.05], tenant='free-1').id for _ in range(10)]"))
        sent.extend(old("[limited.apply_async([['sleep', 0.05]]).id for _ in range(10)]"))
        sent.extend(old("[scripted.delay(['retry']).id, (add.s(1) | add.s(2)).delay().id]"))
        old("[limited_too.delay() for _ in range(4)]")
        sent.extend(fleet.work.apply_async([0, 0.05], tenant="free-1").id for _ in range(3))
        sent.extend(fleet.limited.apply_async([["sleep", 0.05]]).id for _ in range(3))
        fleet.limited_too.delay()
        fleet.wait("end", len(sent) - 15)

    old_worker = old.worker(size=8)
    send()
    new_worker = fleet.worker(size=8, wait=False)
    while not fleet.history("ready", pid=new_worker.pid):
        send()
    for _ in range(2):
        send()
    assert old_worker.stop() == 0
    for _ in range(3):
        send()

    # Not by their results: an old worker can store a RETRY on top of its retry's success.
    until(lambda: set(sent) <= {each.id for each in fleet.history("end")}, "all tasks to run", pause=0.1)
    fleet.wait("end", len(fleet.history("end", task="scripted", retries=0)), task="scripted", retries=1)
    fleet.wait("end", 25, task="limited_too")
    starts = fleet.history("start")
    assert hosts(starts) == {"old", "wor"}
    assert max(Counter((each.id, each.retries) for each in starts).values()) == 1
    assert most_at_once(fleet.history(tenant="free-1")) <= 2
    assert most_at_once(fleet.history(task="limited")) <= 3
    assert len(fleet.history("start", task="limited_too")) == 25
    assert not fleet.history("start", tenant="pro-paused")
    until(lambda: fleet.tenancy.tenant("free-1").waiting == 0, "no job to be left over")
    finish(fleet)


def test_a_backlog_that_the_previous_release_left_is_run_once_by_this_one(both, backlog):
    fleet, old = both(**BY_NAME, **backlog)
    worker = old.worker()
    old("tenancy.pause('pro-paused'), work.apply_async(['paused'], tenant='pro-paused', task_id='paused')")
    assert old("work.delay('before').get(60)") == "before"
    assert worker.stop() == 0
    old("[work.apply_async([f'{t}{n}'], tenant=t, task_id=f'{t}{n}') for t in ('pro-', 'free-') for n in range(3)]")
    old("work.apply_async(['later'], countdown=2), tenancy.cancel('free-1')")
    chained = old("(add.s(1) | add.s(2)).delay().id")

    fleet.worker()
    assert fleet.app.AsyncResult(chained).get(PATIENCE) == 3
    fleet.wait("end", 7, task="work")
    until(lambda: fleet.app.AsyncResult("free-1").state == "REVOKED")
    finish(fleet)
    assert fleet.tenancy.status("paused").reason == "paused"
    fleet.tenancy.resume("pro-paused")
    fleet.wait("end", id="paused")
    fleet.assert_tidy()
    ran = ["before", "free-0", "free-2", "later", "paused", "pro-0", "pro-1", "pro-2"]
    assert sorted(fleet.labels(task="work")) == ran


def test_what_old_workers_run_counts_against_the_caps_until_it_ends(both):
    tiers = {**TIERS, "free": {"weight": 1, "concurrency": 1}}
    config = {"limited": [{"limit": 1}], "tenancy_queues": {"narrow": {"concurrency": 1}}, "tenancy_tiers": tiers}
    fleet, old = both(**BY_NAME, **config)
    old.worker("-Q", "celery,narrow")
    old("work.apply_async([0, 0, 'go'], tenant='free-1'), limited.delay(['gate', 'go'])")
    old("work.apply_async([0, 0, 'go'], queue='narrow'), scripted.delay(['gate', 'go', 'then retry'], 'return')")
    fleet.wait("start", 4)
    fleet.worker("-Q", "celery,narrow")
    held = [fleet.work.apply_async(tenant="free-1"), fleet.limited.delay(), fleet.work.apply_async(queue="narrow")]
    assert [fleet.status(each).reason for each in held] == ["concurrency"] * 3
    until(lambda: sum(each.held for each in fleet.tenancy.queues()) == 3)

    fleet.open("go")
    fleet.wait("end", 8)
    # The old worker is alive and idle, but starts nothing more, not even its own retry.
    assert hosts(fleet.history("start")[4:]) == {"wor"}
    with pytest.raises(FormatError, match="old1@test"):
        fleet.tenancy.finish_upgrade()
    fleet.processes[0].signal(signal.SIGKILL)
    until(lambda: not format_1.hostnames(extension_of(fleet.app).store))
    finish(fleet)


def test_a_queue_stays_with_old_workers_until_a_new_one_serves_it(both):
    fleet, old = both(limited=[{"limit": 1}])
    old_worker = old.worker("-Q", "celery,reports")
    fleet.worker()
    fleet.limited.delay(["gate", "go"])
    fleet.wait("start")
    held = old("limited.apply_async(queue='reports').id")
    assert old("work.apply_async(['free'], queue='reports').get(60)") == "free"
    until(lambda: old(f"tenancy.status('{held}').reason") == "concurrency")
    fleet.open("go")
    assert fleet.wait("start", id=held)[0].host == old_worker.hostname
    old_worker.stop()
    finish(fleet)


def test_old_commands_reach_the_tasks_that_have_moved(both):
    fleet, old = both(limited=[{"rate": "1/h", "name": "slow"}], slots={"cycle": "week", "every": 86_400, "items": 7})
    tenancy = fleet.tenancy
    old("tenancy.pause('a')\n[work.apply_async(task_id=each, tenant='a') for each in ('kept', 'revoked')]")
    old("s = work.s().set(task_id='stamped', tenant='a')\ns.stamp(batch=1)\ns.apply_async()")
    old("limited.delay(), limited.delay(), listens.apply_async(task_id='running')")
    fleet.worker()
    fleet.wait("start", id="running")

    old("tenancy.cancel('running')")
    assert fleet.wait("fired", id="running")[0].reason == "revoked"
    old("tenancy.cancel('revoked'), app.control.revoke_by_stamped_headers({'batch': 1}), tenancy.resume('a')")
    fleet.wait("end", id="kept")
    until(lambda: {fleet.app.AsyncResult(each).state for each in ("revoked", "stamped")} == {"REVOKED"})
    assert len(fleet.history("start", tenant="a")) == 1

    old("tenancy.set_limit('slow', '100/s'), tenancy.set_tier('b', 'pro'), tenancy.override('b', concurrency=2)")
    fleet.wait("end", 2, task="limited")
    assert (tenancy.tenant("b").tier, tenancy.tenant("b").overrides) == ("pro", {"concurrency": 2})
    old("tenancy.remove_override('b')")
    assert tenancy.tenant("b").overrides == {}

    fleet.sweep.apply()
    old("tenancy.reset_slots('sweep'), sweep.apply()")
    assert len(fleet.history("slot")) == 1
    fleet.sweep.apply()
    assert [each.slot for each in fleet.history("slot")] == [0, 0]
    finish(fleet)


def test_an_old_pause_or_revoke_holds_before_any_worker_has_looked(both):
    fleet, old = both()
    old("[work.apply_async(task_id=each, tenant=each) for each in ('paused', 'revoked', 'free')]")
    worker = ScriptWorker(fleet.app)
    worker.node.upgrading.stop()
    assert left_to_move(fleet) == 0
    old("tenancy.pause('paused'), tenancy.cancel('revoked')")
    claims = worker.claim(3)
    assert [each.id for each in claims] == ["free"]
    worker.renew(lease=0)
    finish(fleet)


def test_senders_of_both_releases_face_one_set_of_guards(both):
    fleet, old = both(**BY_NAME, tenancy_tiers={"free": {"max_backlog": 4}, "metered": {"enqueue_limit": "3/h"}})

    def send(tenant):
        return fleet.work.apply_async(tenant=tenant)

    old(
        "[work.apply_async(tenant=each) for each in ('free-1', 'metered-1') for _ in range(2)], tenancy.drain('free-2')"
    )
    send("free-1"), send("free-1"), send("metered-1")
    for tenant, error in {"free-1": BacklogFull, "metered-1": RateLimitError, "free-2": Draining}.items():
        with pytest.raises(error):
            send(tenant)
    fleet.tenancy.drain("free-3")
    assert left_to_move(fleet) == 0
    for tenant, error in {"free-1": "BacklogFull", "metered-1": "RateLimitError", "free-3": "Draining"}.items():
        with pytest.raises(OldError, match=error):
            old(f"work.apply_async(tenant='{tenant}')")
    fleet.tenancy.clear("free-1")
    old("work.apply_async(tenant='free-1')")

    finish(fleet)
    assert fleet.tenancy.tenant("free-1").waiting == 1
    with pytest.raises(OldError, match="StoreUnavailable"):
        old("work.delay()")


@pytest.mark.parametrize("algorithm", ["sliding", "fixed", "smooth"])
def test_standalone_limiters_of_both_releases_spend_one_budget(both, algorithm):
    fleet, old = both()
    options = {"name": "api", "algorithm": algorithm, "burst": 10 if algorithm == "smooth" else None}
    limiter = RateLimiter(fleet.redis.client, "10/d", **options)
    old(f"limiter = ct.RateLimiter(client, '10/d', **{options})\n0")
    granted = [
        each for _ in range(8) for each in (old("limiter.acquire('ann').acquired"), limiter.acquire("ann").acquired)
    ]
    assert granted == [True] * 10 + [False] * 6
    old("limiter.reset('ann')")
    assert limiter.acquire("ann", 9)
    assert old("limiter.acquire('ann').acquired")

    finish(fleet)
    assert not limiter.acquire("ann")
    with pytest.raises(OldError):
        old("limiter.acquire('ann')")


def test_new_commands_reach_old_workers_before_the_first_new_one(both):
    fleet, old = both(slots={"cycle": "week", "every": 86_400, "items": 7})
    tenancy, worker = fleet.tenancy, old.worker()
    old("listens.apply_async(task_id='running')")
    fleet.wait("start")
    tenancy.pause("a")
    old("[work.apply_async([n], task_id=f'a{n}', tenant='a') for n in range(3)]")
    old("s = work.s().set(tenant='a')\ns.stamp(batch=1)\n[s.clone().apply_async() for _ in range(600)]")
    assert [tenancy.status(each).reason for each in ("a0", "running")] == ["paused", None]
    with pytest.raises(FormatError, match="of the previous release still have"):
        tenancy.clear("a")
    assert "They keep the tasks of celery" in str(tenancy.doctor())

    assert tenancy.cancel("a1")
    assert tenancy.cancel("running")
    fleet.app.control.revoke_by_stamped_headers({"batch": 1})
    fleet.wait("fired", id="running")
    tenancy.resume("a")
    fleet.wait("end", id="a2")
    until(lambda: left_to_move(fleet) == 0)
    assert sorted(fleet.labels(tenant="a")) == [0, 2]
    assert fleet.app.AsyncResult("a1").state == "REVOKED"

    tenancy.pause_slots("sweep")
    old("sweep.apply()")
    assert not fleet.history("slot")
    waits = fleet.work.delay("new")
    fleet.worker()
    assert waits.get(PATIENCE) == "new"
    worker.stop()
    finish(fleet)


def test_reports_show_a_slot_processor_that_old_workers_still_drive(both):
    fleet, old = both(slots={"cycle": "week", "every": 86_400, "items": 70})
    tenancy = fleet.tenancy
    worker = old.worker()
    processed = old("sweep.apply(), tenancy.pause_slots('sweep')\ntenancy.slots()[0].processed")

    def shown():
        return [(each.started, each.index, each.processed, each.paused) for each in tenancy.slots()]

    assert shown() == [(True, 1, processed, True)]
    assert "Beat does not drive" not in str(tenancy.doctor())
    # Looking has not taken it from the old workers.
    old("tenancy.resume_slots('sweep'), tenancy.reset_slots('sweep'), sweep.apply()")
    assert [each.slot for each in fleet.history("slot")] == [0, 0]
    tenancy.reset_slots("sweep")
    assert shown() == [(False, 0, 0, False)]
    worker.stop()
    finish(fleet)


def test_a_moved_task_keeps_the_time_of_its_send(both):
    fleet, old = both()
    tenancy, before = fleet.tenancy, datetime.now(timezone.utc)
    old("scripted.apply_async(['fail', 'fail'], task_id='a')")
    between = datetime.now(timezone.utc)
    fleet.scripted.apply_async(["fail", "fail"], task_id="a")
    sent_at = [each.sent_at for each in tenancy.tasks_with_id("a")]
    assert before < sent_at[0] < between < sent_at[1]

    fleet.worker()
    until(lambda: len(tenancy.failed()) == 2)
    first, second = sorted(tenancy.failed(task_id="a"), key=lambda each: each.sent_at)
    assert [first.sent_at, second.sent_at] == sent_at
    assert tenancy.failure(reference(first)) == first
    tenancy.discard(first)
    assert tenancy.failed(task_id="a") == [second]
    finish(fleet)


def test_a_big_backlog_keeps_its_order_while_its_movers_are_killed(both):
    fleet, old = both(result_backend=None)
    old("tenancy.pause(queue='celery')")
    old(
        "[group(work.s(n).set(tenant=f't{n % 300}') for n in range(k, k + 1000)).delay() for k in range(0, 9000, 1000)]"
    )
    for _ in range(2):
        before, workers = left_to_move(fleet), [fleet.worker(wait=False) for _ in range(2)]
        until(lambda before=before: left_to_move(fleet) < before - 300, pause=0.001)
        for worker in workers:
            worker.kill()
    assert left_to_move(fleet) > 0
    worker = ScriptWorker(fleet.app)
    Upgrade(fleet.app).catch_up()
    assert fleet.tenancy.queue("celery").waiting == 9000
    assert not fleet.redis.client.keys(f"{OLD}l[ai]*")

    fleet.tenancy.resume(queue="celery")
    by_tenant = {}
    for claim in worker.run(9000, slots=200):
        by_tenant.setdefault(claim.tenant, []).append(claim.label)
    assert by_tenant == {f"t{n}": list(range(n, 9000, 300)) for n in range(300)}
    worker.renew(lease=0)
    finish(fleet)


def test_a_new_task_waits_for_its_tenants_earlier_ones_to_be_moved(both):
    fleet, old = both()
    old("work.delay()")
    worker = ScriptWorker(fleet.app)
    worker.node.upgrading.stop()
    old("work.apply_async(['first'], tenant='a')")
    fleet.work.apply_async(["second"], tenant="a")
    assert [each.label for each in worker.claim(3)] == [None]
    jobs.move_page(fleet.app, worker.store, None)
    assert [each.label for each in worker.run(2)] == ["first", "second"]
    worker.renew(lease=0)
    finish(fleet)


def test_an_old_sender_is_noticed_in_a_store_that_began_in_format_2(both):
    fleet, old = both()
    fleet.tenancy.pause("a")
    fleet.worker()
    old("work.apply_async(task_id='paused', tenant='a'), tenancy.set_tier('a', 'pro')")
    assert old("work.delay('late').get(60)") == "late"
    assert (fleet.tenancy.status("paused").reason, fleet.tenancy.tenant("a").tier) == ("paused", "pro")
    finish(fleet)
