import pytest
from celery import chain, chord, group

from celery_tenancy import tenant_context

CANVASES = {"chain": chain, "group": group, "chord": lambda members: chord(members, members[-1].clone())}


def waiting(fleet):
    return {tenant.id: tenant.waiting for tenant in fleet.tenancy.tenants()}


@pytest.mark.patch("Celery.send_task")
def test_a_send_by_name_goes_to_the_backlog_and_not_to_the_broker(make_fleet):
    fleet = make_fleet()
    fleet.app.send_task("keyed", ["acme"])
    assert (waiting(fleet), fleet.redis.client.llen("celery")) == ({"acme": 1}, 0)


@pytest.mark.patch("chain.run", "group.apply_async")
@pytest.mark.parametrize("kind", CANVASES)
def test_the_tenant_of_a_canvas_gives_way_to_a_members_own(make_fleet, kind):
    fleet = make_fleet()
    CANVASES[kind]([fleet.work.si().set(tenant="own"), fleet.work.si()]).apply_async(tenant="whole")
    assert waiting(fleet) == ({"own": 1} if kind == "chain" else {"own": 1, "whole": 1})


@pytest.mark.patch("chain.set", "group.set")
@pytest.mark.parametrize("kind", CANVASES)
def test_a_canvas_keeps_its_tenant_when_it_is_joined_to_another(make_fleet, kind):
    fleet = make_fleet()
    inner = CANVASES[kind]([fleet.work.si(), fleet.work.si()]).set(tenant="inner")
    with tenant_context("outer"):
        (inner | fleet.work.si()).delay()
    assert waiting(fleet) == {"inner": 1 if kind == "chain" else 2}


@pytest.mark.patch("chord.apply_async", "chord.set")
def test_a_chords_tenant_reaches_its_callback_and_no_further(make_fleet):
    fleet = make_fleet()
    fleet.worker()

    def joined(label):
        return chord([fleet.work.si("own").set(tenant="own"), fleet.work.si(label)], fleet.work.si(label))

    with tenant_context("outer"):
        joined("sent").apply_async(tenant="sent")
        chord([fleet.work.si("sent")], fleet.work.si("own").set(tenant="own")).apply_async(tenant="sent")
        (joined("set").set(tenant="set") | fleet.work.si("outer")).delay()
    assert [(event.label, event.tenant) for event in fleet.wait("start", 9) if event.label != event.tenant] == []
