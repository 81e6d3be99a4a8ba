"""What a narrow question costs Redis must not grow with what it leaves out. The cost is counted in commands."""

import pytest

from celery_tenancy.app.extension import extension_of
from tests.features.test_listing import mixes


def commands_for(shop, call):
    with extension_of(shop.app).store.client() as client:
        before = client.info("stats")["total_commands_processed"]
        answer = call()
        return answer, client.info("stats")["total_commands_processed"] - before


def failing(shop, name):
    def fail(account, error):
        raise {"KeyError": KeyError, "OSError": OSError}[error]

    return shop.task(name=name)(fail)


def test_rare_failures_are_found_without_reading_the_others(shop):
    common, rare, fleet = failing(shop, "common"), failing(shop, "rare"), shop.open()
    sent = rare.apply_async(("acme", "OSError"), queue="bulk")
    fleet.run(throw=False)
    for _ in range(200):
        common.delay("acme", "KeyError")
    fleet.run(throw=False)
    for filters in ({"error": "OSError"}, {"task": "rare"}, {"queue": "bulk"}, {"tenant": "acme", "error": "OSError"}):
        page, commands = commands_for(shop, lambda filters=filters: fleet.tenancy.failed(**filters))
        assert ([each.id for each in page], commands < 80) == ([sent.id], True), (filters, commands)


def test_every_mix_of_filters_pages_through_the_failures_in_order(shop):
    tasks, fleet, sent = {name: failing(shop, name) for name in ("a", "ab")}, shop.open(), {}
    for number in range(48):
        tenant, task = ["acme", "globex"][number % 2], ["a", "ab"][number // 2 % 2]
        queue, error = ["bulk", "bulk2", "celery"][number % 3], ["KeyError", "OSError"][number // 4 % 2]
        task_id = tasks[task].apply_async((tenant, error), queue=queue).id
        sent[task_id] = {"tenant": tenant, "task": task, "queue": queue, "error": error, "since": "390s"}
        fleet.run(throw=False)
        fleet.advance(10)
    for task_id in list(sent)[:9]:
        del sent[task_id]["since"]
    for filters in mixes(tenant="acme", task="a", queue="bulk", error="OSError", since="390s"):
        pages = [fleet.tenancy.failed(**filters, limit=3)]
        while pages[-1].next:
            pages.append(fleet.tenancy.failed(**filters, limit=3, after=pages[-1].next))
        wanted = [task_id for task_id, facts in reversed(sent.items()) if filters.items() <= facts.items()]
        assert [each.id for page in pages for each in page] == wanted, filters
        assert not filters or fleet.tenancy.replay_all(**filters, dry_run=True) == len(wanted)


def test_a_bulk_replay_leaves_what_fails_again_meanwhile(shop, monkeypatch):
    monkeypatch.setattr("celery_tenancy.store.failure_index.MOST_ENTRIES", 30)
    deliver, fleet = failing(shop, "deliver"), shop.open()
    for _ in range(120):
        deliver.delay("acme", "KeyError")
    fleet.run(throw=False)
    for filters in ({"error": "KeyError"}, {"tenant": "acme"}):
        pages = []

        def fail_again(count, pages=pages):
            pages.append(count)
            assert sum(pages) <= 120
            fleet.run(throw=False)

        assert fleet.tenancy.replay_all(**filters, progress=fail_again) == 120


def test_failures_are_counted_in_more_groups_than_one_script_reads(shop):
    @shop.task()
    def deliver(account, number):
        raise type(f"Error{number}", (Exception,), {})

    fleet = shop.open()
    for number in range(250):
        deliver.delay("acme", number % 230)
    fleet.run(throw=False)
    assert [each.count for each in fleet.tenancy.failure_groups()] == [2] * 20 + [1] * 210
    assert len(fleet.tenancy.failed(task="deliver", limit=1000)) == 250


@pytest.mark.parametrize("scope", [{"task": "rare"}, {"task": "rare", "queue": "celery"}], ids="+".join)
def test_a_tasks_backlog_is_reached_without_reading_other_tasks_lanes(shop, scope):
    common, rare, fleet = failing(shop, "common"), failing(shop, "rare"), shop.open()
    for number in range(450):
        common.delay(f"tenant{number}", "")
    rare.delay("acme", ""), rare.apply_async(("acme", ""), countdown=60)
    count, commands = commands_for(shop, lambda: fleet.tenancy.clear(**scope, dry_run=True))
    assert (count, commands < 80) == (2, True), commands
    assert fleet.tenancy.clear(task="common", dry_run=True) == 450
    for method in (fleet.tenancy.pause, fleet.tenancy.clear):
        answer, commands = commands_for(shop, lambda method=method: method(**scope))
        assert commands < 250, (method, commands)
    assert (answer, fleet.tenancy.tasks(task="rare")) == (2, [])


def test_a_search_for_retries_reads_the_other_jobs_in_bulk(shop):
    deliver, fleet = failing(shop, "deliver"), shop.open()
    for _ in range(600):
        deliver.delay("acme", "")
    page, commands = commands_for(shop, lambda: fleet.tenancy.tasks(state="SCHEDULED_FOR_RETRY"))
    assert (page, page.next, commands < 100) == ([], None, True), commands
