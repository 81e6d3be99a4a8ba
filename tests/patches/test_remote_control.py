import pytest

from tests.harness.foreign import run_without_package
from tests.harness.processes import PATIENCE


@pytest.mark.patch("Control.broadcast")
def test_a_broadcast_that_no_worker_hears_still_holds(make_fleet):
    fleet = make_fleet(other={"rate_limit": "1/h"})
    result = fleet.work.delay()
    result.revoke()
    fleet.app.control.rate_limit("other", "5/s")
    assert fleet.status(result).state == "CANCELLED"
    assert [info.override for info in fleet.tenancy.limits() if info.override] == ["5/s"]


@pytest.mark.patch("Panel.rate_limit")
def test_a_worker_stores_the_rate_limit_of_a_client_without_the_package(make_fleet):
    fleet = make_fleet(other={"rate_limit": "1/h"})
    fleet.wait_listening(fleet.worker())
    run_without_package(
        fleet, f"assert app.control.rate_limit('other', '5/s', reply=True, limit=1, timeout={PATIENCE})"
    )
    assert [info.override for info in fleet.tenancy.limits() if info.override] == ["5/s"]


@pytest.mark.patch("Panel.revoke", "Panel.terminate")
def test_a_worker_stores_no_result_for_a_task_that_runs_elsewhere(make_fleet):
    fleet = make_fleet()
    bystander = fleet.worker("-Q", "elsewhere")
    result = fleet.work.delay(gate="never")
    fleet.worker()
    fleet.wait("start")
    fleet.wait_listening(bystander)
    for command in ("revoke", "terminate"):
        arguments = {"task_id": [result.id], "signal": "SIGTERM"}
        assert fleet.app.control.broadcast(command, arguments, [bystander.hostname], reply=True, timeout=PATIENCE)
        assert result.state == "PENDING"
