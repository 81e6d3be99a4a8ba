"""A sender may choose a task's id, so several tasks and failures can have one, also of different tenants."""

import json

import pytest
from celery.bin.base import CLIContext
from click.testing import CliRunner

from celery_tenancy import ConfigurationError, NotFound
from celery_tenancy.model.references import reference
from celery_tenancy.surfaces import cli


@pytest.fixture
def deliver(shop):
    return shop.task(name="deliver")(lambda account, value: {}[value])


@pytest.fixture
def fleet(shop, deliver):
    return shop.open()


@pytest.fixture
def fail(fleet, deliver):
    def fail(*calls, task_id="same"):
        for call in calls:
            deliver.apply_async(call, task_id=task_id)
            fleet.run(throw=False)

    return fail


def rerun(fleet):
    return [tuple(run.args) for run in fleet.run(throw=False)]


def test_an_earlier_failure_is_found_once_the_later_one_is_gone(fleet, fail):
    fail(("acme", 1), ("acme", 2), ("acme", 3))
    fleet.tenancy.discard("same")
    assert fleet.tenancy.failure("same").error_text == "2"
    fleet.tenancy.replay("same"), fleet.tenancy.replay("same")
    assert rerun(fleet) == [("acme", 2), ("acme", 1)]
    assert fleet.tenancy.failure("same") is None


@pytest.mark.parametrize("method", ["failure", "replay", "discard"])
def test_an_id_that_failed_for_two_tenants_is_not_guessed_at(fleet, fail, method):
    fail(("acme", 1), *[("globex", 2)] * 120)
    with pytest.raises(ConfigurationError, match="'globex' and 'acme'"):
        getattr(fleet.tenancy, method)("same")
    assert (fleet.tenancy.failure_groups()[0].count, rerun(fleet)) == (121, [])
    assert fleet.tenancy.failure("same", tenant="acme").error_text == "1"
    with pytest.raises(NotFound):
        fleet.tenancy.replay("same", tenant="initech")
    fleet.tenancy.replay("same", tenant="acme")
    assert rerun(fleet) == [("acme", 1)]


def test_a_reference_names_one_failure(fleet, fail):
    fail(("acme", 1), ("acme", 2), ("globex", 3))
    failures = fleet.tenancy.failed(task_id="same")
    assert [each.error_text for each in failures] == ["3", "2", "1"]
    name = reference(failures[2])
    # Another tenant's task, whose id is that reference, neither hides the failure nor stands in for it.
    fail(("globex", 4), task_id=name)
    assert fleet.tenancy.failure(name) == failures[2]
    fleet.tenancy.replay(name, tenant="acme")
    assert rerun(fleet) == [("acme", 1)]
    with pytest.raises(NotFound):
        fleet.tenancy.replay(name)
    with pytest.raises(NotFound):
        fleet.tenancy.replay(failures[0], tenant="acme")
    fleet.tenancy.discard(fleet.tenancy.failed("globex")[0])
    assert [each.error_text for each in fleet.tenancy.failed("globex")] == ["3"]


def test_the_commands_show_every_failure_of_an_id_and_take_a_tenant(shop, fleet, fail):
    def run(*words):
        return CliRunner().invoke(cli.tenancy, words, obj=CLIContext(shop.app, True, None))

    fail(("acme", 1), ("globex", 2), ("initech", 3))
    shown = run("failed", "same").output
    assert all(reference(each) in shown and f"KeyError: {each.error_text}" in shown for each in fleet.tenancy.failed())
    assert json.loads(run("failed", "same", "--tenant", "acme", "--json").output)["error_text"] == "1"
    assert run("replay", "same").exit_code == 2
    assert run("replay", "same", "--tenant", "acme").exit_code == 0
    assert run("discard", "same", "--tenant", "globex").exit_code == 0
    assert [each.tenant for each in fleet.tenancy.failed()] == ["initech"]
    assert rerun(fleet) == [("acme", 1)]


def test_every_waiting_task_with_an_id_is_found(fleet, deliver):
    for account in ["acme"] * 300 + ["globex"]:
        deliver.apply_async((account, 0), task_id="same")
    assert [each.tenant for each in fleet.tenancy.tasks_with_id("same")] == ["acme"] * 300 + ["globex"]


def test_a_tenants_cancel_leaves_other_tenants_tasks_with_the_id(fleet, deliver):
    for call in [("acme", 0)] * 120 + [("globex", 1)]:
        deliver.apply_async(call, task_id="same")
    assert fleet.tenancy.cancel_each(["same", "unknown"], tenant="initech") == 0
    assert fleet.tenancy.cancel_each(["same", "unknown"], tenant="acme") == 120
    assert rerun(fleet) == [("globex", 1)]


def test_the_status_of_an_id_is_that_of_the_task_that_runs(shop):
    look = shop.task(name="look")(lambda account: seen.extend(fleet.tenancy.status("same").state for _ in range(5)))
    fleet, seen = shop.open(), []
    for _ in range(600):
        look.apply_async(("acme",), task_id="same", countdown=60)
    look.apply_async(("acme",), task_id="same")
    fleet.run()
    assert seen == ["RUNNING"] * 5


@pytest.mark.parametrize("how", ["cancel_each", "cancel_all"])
def test_a_tenants_cancel_holds_for_its_own_later_sends_alone(shop, how):
    @shop.task()
    def report(account, cancels=False):
        if cancels:
            getattr(fleet.tenancy, how)(*[["same"]] * (how == "cancel_each"), tenant=account)

    fleet = shop.open()
    report.apply_async(("acme", True), task_id="same")
    fleet.run(throw=False)
    # The first of each pair puts the lane in line, so that the second tries the short way.
    for account in ("acme", "globex"):
        report.delay(account), report.apply_async((account,), task_id="same")
    assert [run.tenant for run in fleet.run() if run.id == "same"] == ["globex"]

    fleet.tenancy.cancel("same")
    report.apply_async(("globex",), task_id="same")
    assert fleet.run() == []
