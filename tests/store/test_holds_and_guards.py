import pytest

from celery_tenancy import BacklogFull
from celery_tenancy.store import clock
from tests.harness.internals import store_on


def test_tasks_with_a_countdown_fill_the_backlog_too(make_fleet):
    fleet = make_fleet(tenancy_tiers={"free": {"max_backlog": 2}})
    fleet.work.apply_async(tenant="acme", countdown=600)
    fleet.work.apply_async(tenant="acme")
    with pytest.raises(BacklogFull):
        fleet.work.apply_async(tenant="acme")


def test_a_short_hold_on_one_task_does_not_lift_a_long_one_on_another(make_fleet):
    fleet = make_fleet()
    fleet.worker()
    fleet.wait_status(fleet.scripted.apply_async([["retry-after", 3600]], tenant="acme"), reason="retry-after")
    fleet.wait_status(fleet.limited.apply_async([["retry-after", 0.01]], tenant="acme"), "COMPLETED")
    # With a priority of its own, it does not just wait behind the first.
    fleet.scripted.apply_async(tenant="acme", priority=9)
    assert [event.task for event in fleet.settled()] == ["scripted", "limited", "limited"]


def test_a_wait_does_not_grow_when_redis_clock_steps_back(make_fleet):
    fleet = make_fleet()
    result = fleet.work.apply_async(countdown=600)
    clock.advance(store_on(fleet.redis), -3600)
    assert 0 < fleet.status(result).countdown < 601
