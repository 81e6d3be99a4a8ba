"""Redis sorts a lane's jobs with equal places as text, which differs from their order as numbers of mixed lengths."""

import pytest

from celery_tenancy import Ordered, TenantTask
from celery_tenancy.app.extension import extension_of
from celery_tenancy.store import clock

#: In seconds. Job numbers gain a digit here. Those of jobs that were moved from format 1 are a digit short too.
LONGER_FROM = 10**9


def add_task(project):
    @project.task(name="in_order", base=TenantTask, ordered=Ordered())
    def in_order():
        pass


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_pages_have_each_job_once(make_fleet, limit):
    fleet, sent = make_fleet(extend=f"{__name__}:add_task"), []
    store = extension_of(fleet.app).store
    for now in (LONGER_FROM - 1, LONGER_FROM + 1):
        clock.stop(store, now)
        sent += [fleet.in_order.apply_async(tenant="acme").id for _ in range(4)]
    (lane,) = fleet.redis.client.keys(f"{store.prefix}lane:*")
    # All but the first are blocked, and so have one place.
    jobs = fleet.redis.client.zrange(lane, 1, -1, withscores=True)
    assert len({place for _, place in jobs}) == 1
    assert {len(number) for number, _ in jobs} == {15, 16}

    listed, after = [], None
    for _ in range(20):
        page = fleet.tenancy.tasks(limit=limit, after=after)
        listed += [task.id for task in page]
        if not (after := page.next):
            break
    assert sorted(listed) == sorted(sent)
