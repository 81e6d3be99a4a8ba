import base64
import itertools

import pytest
from celery.bin.base import CLIContext
from click.testing import CliRunner

from celery_tenancy import ConfigurationError, Draining, RateLimit, Tenancy
from celery_tenancy.surfaces import cli

TENANTS, QUEUES, TASKS = ["acme", "globex"], ["celery", "bulk"], ["deliver", "export"]


@pytest.fixture
def loaded(shop):
    tasks = {name: shop.task(name=name)(lambda account, value=0: value) for name in TASKS}
    fleet, sent = shop.open(), {}
    for tenant, queue, task, state, value in itertools.product(TENANTS, QUEUES, TASKS, ["PENDING", "SCHEDULED"], "abc"):
        result = tasks[task].apply_async((tenant, f"order-{value}"), queue=queue, countdown=60 * (state != "PENDING"))
        sent[result.id] = {"tenant": tenant, "queue": queue, "task": task, "state": state}
    return fleet, tasks, sent


def listed(tenancy, **filters):
    page = tenancy.tasks(limit=5, **filters)
    found = list(page)
    while page.next:
        found += (page := tenancy.tasks(limit=5, after=page.next, **filters))
    return found


def mixes(**values):
    for size in range(len(values) + 1):
        yield from map(dict, itertools.combinations(values.items(), size))


def matching(sent, filters):
    return sorted(task_id for task_id, facts in sent.items() if filters.items() <= facts.items())


@pytest.mark.parametrize("state", ["PENDING", "SCHEDULED"])
def test_every_mix_of_filters_lists_each_match_once(loaded, state):
    fleet, _, sent = loaded
    for filters in mixes(tenant="acme", queue="bulk", task="export", state=state):
        assert sorted(task.id for task in listed(fleet.tenancy, **filters)) == matching(sent, filters), filters


def test_a_search_finds_ids_and_only_the_text_that_may_be_shown(loaded):
    fleet, tasks, _ = loaded
    hidden = tasks["export"].apply_async(("acme", "order-b"), argsrepr="<secret>")
    assert len(listed(fleet.tenancy, tenant="acme", contains="order-b")) == 8
    assert [task.argsrepr for task in listed(fleet.tenancy, contains=hidden.id[:13])] == ["<secret>"]
    assert listed(fleet.tenancy, contains="order-b", search_arguments=False) == []


def test_a_running_and_a_held_task_say_so(shop):
    @shop.task(limits=[RateLimit("1/m", name="slow")])
    def look(account):
        seen.extend((task.state, task.reason) for task in fleet.tenancy.tasks(account))

    fleet, seen = shop.open(), []
    look.delay("acme"), look.delay("acme")
    fleet.run()
    assert seen[0] == ("RUNNING", None)
    assert [(task.state, task.limit) for task in fleet.tenancy.tasks("acme")] == [("PENDING", "slow")]


@pytest.mark.parametrize("scope", list(mixes(tenant="acme", queue="bulk", task="export"))[1:], ids="+".join)
def test_a_combined_scope_pauses_drains_and_clears_only_what_it_names(loaded, scope):
    fleet, tasks, sent = loaded
    inside = matching(sent, scope)
    fleet.tenancy.pause(**scope)
    assert sorted(run.id for run in fleet.run(duration=61)) == sorted(sent.keys() - inside)
    assert fleet.tenancy.clear(**scope, dry_run=True) == fleet.tenancy.cancel_all(**scope, dry_run=True) == len(inside)
    assert fleet.tenancy.clear(**scope) == len(inside)
    fleet.tenancy.resume(**scope)
    fleet.tenancy.drain(**scope)
    with pytest.raises(Draining):
        tasks["export"].apply_async(("acme",), queue="bulk")
    tasks["deliver"].delay("globex")
    fleet.tenancy.resume(**dict([next(iter(scope.items()))]))
    tasks["export"].apply_async(("acme",), queue="bulk")
    assert len(fleet.run()) == 2


@pytest.mark.parametrize("call", ["clear", "cancel_all", "replay_all", "discard_all"])
def test_a_bulk_change_needs_a_filter(loaded, call):
    with pytest.raises(ConfigurationError, match="at least one"):
        getattr(loaded[0].tenancy, call)()


def test_actions_are_logged_with_who_and_when(loaded):
    fleet = loaded[0]
    tenancy = Tenancy(fleet.app, user="ann")
    tenancy.clear(tenant="acme", dry_run=True)
    tenancy.clear(tenant="acme", task="export")
    (action,) = tenancy.actions()
    assert (action.user, action.action, action.tenant, action.at) == ("ann", "clear", "acme", fleet.now)
    assert action.details["task"] == "export"


def test_a_tenants_cursor_names_nothing_of_another_tenant(shop, monkeypatch):
    monkeypatch.setattr("celery_tenancy.store.listing.MOST_CALLS", 1)
    deliver, fleet = shop.task(name="deliver")(lambda account: None), shop.open()
    for number in range(210):
        deliver.apply_async(("globex",), queue=f"m-secret{number}")
    sent = [deliver.apply_async(("acme",), queue=queue).id for queue in ("a", "a", "z")]
    for limit in (1, 2, 3):
        pages = [fleet.tenancy.tasks("acme", limit=limit)]
        while pages[-1].next:
            assert b"secret" not in base64.urlsafe_b64decode(pages[-1].next)
            pages.append(fleet.tenancy.tasks("acme", limit=limit, after=pages[-1].next))
        assert [task.id for page in pages for task in page] == sent
    with pytest.raises(ConfigurationError, match="after must be"):
        fleet.tenancy.tasks("acme", queue="unknown", after="x")
    fleet.tenancy.clear(tenant="globex")


def test_a_pause_counts_what_runs_apart_from_what_waits(loaded, monkeypatch):
    fleet, tasks, _ = loaded
    count_waiting = Tenancy._count_waiting

    def while_more_is_sent(*args):
        tasks["export"].delay("acme")
        return count_waiting(*args)

    monkeypatch.setattr(Tenancy, "_count_waiting", while_more_is_sent)
    result = CliRunner().invoke(cli.tenancy, ["pause", "--tenant", "acme"], obj=CLIContext(fleet.app, True, None))
    assert result.output == "Paused tenant 'acme': 25 waiting, 0 running.\n"
