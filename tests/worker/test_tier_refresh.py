"""Tiers that follow the resolver with no send, and survive its failures."""

from itertools import pairwise
from pathlib import Path

import pytest

from celery_tenancy import BacklogFull, TenantTask
from celery_tenancy.worker import tier_refresh
from tests.harness.processes import PATIENCE, until

TIERS = {"free": {"weight": 1, "max_backlog": 2}, "enterprise": {"weight": 20}}


def plans_in_a_file(project):
    def resolver(tenant):
        project.note("asked", tenant=tenant)
        return Path(project.config["folder"], "plan").read_text()

    @project.task(name="fans_out", base=TenantTask)
    def fans_out(tenants):
        return [project.app.tasks["keyed"].delay(tenant).id for tenant in tenants]

    project.app.conf.tenancy_tier_resolver = resolver
    if "refresh_seconds" in project.config:
        tier_refresh.REFRESH_SECONDS = project.config["refresh_seconds"]


@pytest.fixture
def fleet(make_fleet):
    return make_fleet(extend=f"{__name__}:plans_in_a_file", tenancy_tiers=TIERS)


def set_plan(fleet, plan):
    (fleet.folder / "new").write_text(plan)
    (fleet.folder / "new").replace(fleet.folder / "plan")


def tiers_of_waiting(fleet):
    return {each.tier for each in fleet.tenancy.tenants()}


def test_a_change_of_plan_reaches_waiting_tasks_and_the_fleet_asks_once(fleet):
    set_plan(fleet, "free")
    fleet.tenancy.pause(queue="celery")
    for number in range(20):
        fleet.keyed.delay(number)
    set_plan(fleet, "enterprise")
    fleet.workers(2, refresh_seconds=1)
    until(lambda: tiers_of_waiting(fleet) == {"enterprise"}, "the new plan")

    (fleet.folder / "plan").unlink()
    asked = len(fleet.history("asked", tenant="0"))
    times = [each.at for each in fleet.wait("asked", asked + 3, tenant="0")][1:]
    assert tiers_of_waiting(fleet) == {"enterprise"}
    # Each worker asking for itself would halve the gaps.
    assert sum(later - earlier for earlier, later in pairwise(times)) / (len(times) - 1) > 0.7


def test_a_refresh_outranks_what_a_sender_has_cached(fleet):
    set_plan(fleet, "free")
    fleet.keyed.delay("acme")
    set_plan(fleet, "enterprise")
    assert type(fleet.tenancy)(fleet.make_app()).refresh_tier("acme") == "enterprise"
    for _ in range(3):
        fleet.keyed.delay("acme")
    assert tiers_of_waiting(fleet) == {"enterprise"}


def test_a_failure_in_a_new_process_demotes_nobody_and_no_guard_refuses_on_a_guess(fleet):
    set_plan(fleet, "enterprise")
    fleet.keyed.delay("acme")
    fleet.tenancy.clear(tenant="acme")
    (fleet.folder / "plan").unlink()
    keyed = fleet.make_app().tasks["keyed"]
    for tenant in ["acme", "unknown"] * 3:
        keyed.delay(tenant)
    assert {each.id: each.tier for each in fleet.tenancy.tenants()} == {"acme": "enterprise", "unknown": "free"}
    set_plan(fleet, "free")
    with pytest.raises(BacklogFull):
        until(lambda: not keyed.delay("unknown"), "a refusal")


def test_an_idle_tenant_is_shown_in_its_tier(fleet):
    set_plan(fleet, "enterprise")
    assert fleet.tenancy.tenant("acme").tier == "enterprise"


def test_a_task_asks_only_about_tenants_that_the_fleet_does_not_know(fleet):
    set_plan(fleet, "enterprise")
    fleet.keyed.delay("known")
    parent = fleet.fans_out.apply_async([["own", "known", "new"]], tenant="own")
    fleet.worker()
    assert [fleet.app.AsyncResult(each).get(PATIENCE)[1] for each in parent.get(PATIENCE)] == ["enterprise"] * 3
    assert [each.tenant for each in fleet.history("asked")] == ["known", "own", "new"]
