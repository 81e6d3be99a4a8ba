import pytest

from celery_tenancy import ConcurrencyLimit, Debounce, RateLimit, TenantTask, Unique
from tests.harness.long_tasks import LongTasks, job
from tests.harness.processes import PATIENCE


def long_tasks(project):
    for name, options in {
        "long": {"preemptible": True},
        "firm": {},
        "debounced": {"debounce": Debounce(2)},
        "paced": {"limits": [RateLimit("1/3s")]},
        "capped": {"limits": [ConcurrencyLimit(1)]},
    }.items():
        project.task(name=name, base=TenantTask, tenant_key="account", **options)(job)


@pytest.fixture
def fleet(make_fleet):
    resolver = "tests.project:tier_from_name"
    return make_fleet(extend=f"{__name__}:long_tasks", result_backend=None, tenancy_tier_resolver=resolver)


@pytest.fixture
def pool(fleet):
    with LongTasks(fleet.app) as pool:
        yield pool


def send(task, count, tenant, queue=None, **kwargs):
    return [task.apply_async((tenant,), kwargs, queue=queue) for _ in range(count)]


def starts(pool, tenant):
    return [run.started for run in pool.runs if run.tenant == tenant]


@pytest.mark.parametrize("hog", ["free-hog", "enterprise-hog"])
def test_one_task_steps_aside_and_comes_back_first(fleet, pool, hog):
    pool.worker(2)
    pool.worker(2)
    send(fleet.long, 8, hog)
    pool.run(3)
    assert pool.preemptions == 0
    send(fleet.firm, 1, "free-quiet", seconds=1)
    pool.run(5)
    assert starts(pool, "free-quiet") == [pytest.approx(4.1, abs=0.01)]
    assert [run.id for run in pool.runs if run.was_preempted] == [pool.runs[-1].id]


def test_nothing_steps_aside_for_a_task_that_could_not_start(fleet, pool):
    pool.worker(5)
    send(fleet.capped, 1, "free-other")
    send(fleet.long, 4, "free-hog")
    pool.run(1)
    fleet.tenancy.pause("free-paused")
    send(fleet.firm, 1, "free-paused")
    send(fleet.capped, 1, "free-quiet")
    send(fleet.firm, 1, "free-quiet", queue="unserved")
    pool.run(5)
    assert pool.preemptions == 0


@pytest.mark.parametrize(("name", "due"), [("debounced", 4), ("paced", 3)])
def test_a_task_that_becomes_runnable_while_every_slot_is_taken(fleet, pool, name, due):
    pool.worker(2)
    send(fleet.paced, 1, "free-early", seconds=0.01)
    pool.run(0.1)
    send(fleet.long, 2, "free-hog")
    pool.run(1.9)
    send(fleet.app.tasks[name], 1, "free-quiet")
    pool.run(6)
    assert starts(pool, "free-quiet") == [pytest.approx(due + 1.25, abs=0.25)]


def test_slots_on_other_workers_do_not_count(fleet, pool):
    pool.worker(4)
    pool.worker(6, ["mail"])
    send(fleet.firm, 6, "free-quiet", queue="mail")
    send(fleet.long, 4, "free-hog")
    pool.run(1)
    send(fleet.firm, 4, "free-quiet")
    pool.run(5)
    assert pool.slots == {"free-hog": 2, "free-quiet": 8}


def test_another_is_asked_if_the_first_does_not_stop(fleet, pool):
    pool.worker(3)
    send(fleet.long, 1, "free-hog", stops_after=1000)
    pool.run(1)
    send(fleet.long, 2, "free-hog")
    pool.run(1)
    send(fleet.firm, 1, "free-quiet")
    pool.run(4)
    assert starts(pool, "free-quiet") == [pytest.approx(4.1, abs=0.01)]


@pytest.mark.parametrize(
    ("other", "stops_after", "shares", "most"),
    [("free-b", 0.1, (3, 3), 3), ("free-b", 8, (3, 3), 6), ("pro-b", 0.1, (1, 5), 5)],
)
def test_two_busy_tenants_settle_at_their_shares(fleet, pool, other, stops_after, shares, most):
    pool.worker(6)
    send(fleet.long, 8, "free-a", stops_after=stops_after)
    pool.run(1)
    send(fleet.long, 8, other, stops_after=stops_after)
    pool.run(60)
    assert (pool.slots["free-a"], pool.slots[other]) == shares
    assert pool.preemptions <= most


def test_one_slot_changes_hands_ever_more_slowly(fleet, pool):
    pool.worker(1)
    send(fleet.long, 1, "free-a")
    pool.run(1)
    send(fleet.long, 1, "free-b")
    pool.run(40)
    turns = [later.started - run.started for run, later in zip(pool.runs, pool.runs[1:], strict=False)]
    assert 2 <= len(turns) <= 5
    assert min(turns) >= 1


def test_a_task_that_started_in_time_does_not_expire_for_stepping_aside(fleet, pool):
    pool.worker(1)
    result = fleet.long.apply_async(("free-hog",), {"seconds": 5}, expires=2)
    pool.run(1)
    send(fleet.firm, 1, "free-quiet", seconds=1)
    pool.run(7)
    assert pool.preemptions == 1
    assert fleet.status(result).state == "COMPLETED"


def exports(project):
    @project.task(name="export", base=TenantTask, bind=True, preemptible=True, unique=Unique(), max_deliveries=1)
    def export(self, label):
        page = self.last_checkpoint or 0
        with project.noted(self, label):
            while not project.is_open("last page"):
                project.note("page", label=label, page=page)
                page += 1
                self.abort_signal.wait(0.05)
                self.checkpoint(page)
        return page


@pytest.mark.parametrize("kind", ["prefork", "threads"])
def test_a_real_task_resumes_from_its_checkpoint(make_fleet, kind):
    fleet = make_fleet(extend=f"{__name__}:exports", tenancy_preempt_after=0.1)
    fleet.worker(pool=kind, size=2)
    results = {label: fleet.export.apply_async((label,), tenant="hog") for label in "ab"}
    fleet.wait("start", 2)
    assert fleet.work.apply_async(("quiet",), tenant="quiet").get(PATIENCE) == "quiet"
    fleet.wait("start", 3, tenant="hog")
    fleet.open("last page")
    for label, result in results.items():
        pages = result.get(PATIENCE)
        assert [each.page for each in fleet.history("page", label=label)] == list(range(pages))
    assert {each.reason for each in fleet.history("task_aborted")} == {"preempted"}
    assert {each.retries for each in fleet.history("start")} == {0}
    fleet.assert_tidy()


def test_a_tenant_may_have_used_a_queue_that_is_gone(fleet, pool):
    worker = pool.worker(2)
    for tenant in ("free-early", "free-hog"):
        send(fleet.firm, 1, tenant, queue="unserved")
        fleet.tenancy.clear(tenant)
        pool.run(40)
        # A renewal sweeps the tenants that have been idle for a minute.
        worker.node.lease.routine.poke()
        pool.run(0.1)
    send(fleet.long, 2, "free-hog")
    pool.run(1)
    send(fleet.firm, 1, "free-quiet", seconds=1)
    pool.run(3)
    assert len(starts(pool, "free-quiet")) == 1
