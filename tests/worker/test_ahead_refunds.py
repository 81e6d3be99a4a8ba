"""A task that was claimed ahead, and goes back, gets back only what it was charged."""

import pytest

from tests.harness.simulation import ScriptWorker, skip_ahead, stop_clock

from .test_ahead import eager_worker, in_full_swing, running, send


@pytest.mark.parametrize("before", [None, "100000/m"], ids=["no rate", "another window"])
def test_a_rate_that_was_set_after_the_claim_gives_no_refund(make_fleet, before):
    fleet = make_fleet(
        extend="tests.worker.test_ahead:add_tasks", tenancy_tiers={"free": {"rate_limit": before}}, result_backend=None
    )
    stop_clock(fleet.app)
    send(fleet.short, 500)
    worker, other = eager_worker(fleet), ScriptWorker(fleet.app)
    in_full_swing(fleet, worker)
    assert running(fleet) > 10
    fleet.tenancy.override("free-1", rate_limit="40/s", ttl=60)
    skip_ahead(worker.store, 0.051)
    assert len(other.claim(100)) == 40
    worker.claim(0)
    assert running(fleet) == 40 + 2
    assert len(other.claim(100)) == 0
