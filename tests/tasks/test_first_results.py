"""A task's first state is stored in one call, and is what Celery would have stored."""

import pytest

from celery_tenancy import TenantTask
from tests.harness.processes import PATIENCE
from tests.harness.servers import RedisServer


@pytest.fixture
def results(tmp_path, cleanup):
    (tmp_path / "results").mkdir()
    return cleanup(RedisServer(tmp_path / "results"))


def calls(server, command):
    return server.client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def run(fleet, task, *args, **options):
    result = task.apply_async(args, **options)
    fleet.wait_status(result, "COMPLETED")
    return result


def test_it_takes_one_call_and_is_announced_and_expires(make_fleet, results):
    fleet = make_fleet(result_backend=results.url, result_expires=500)
    fleet.worker()
    result = run(fleet, fleet.echo, "é")
    assert [calls(results, command) for command in ("get", "multi", "publish")] == [0, 0, 1]
    assert 400 < results.client.ttl(f"celery-task-meta-{result.id}") <= 500
    assert result.get(PATIENCE) == "é"


def add_progress(project):
    @project.task(name="progress", base=TenantTask, bind=True)
    def progress(self):
        self.update_state(state="HALF")
        return "whole"


def test_an_earlier_state_is_replaced_unless_it_is_a_success(make_fleet):
    fleet = make_fleet(extend=f"{__name__}:add_progress")
    fleet.worker()
    assert run(fleet, fleet.progress).get(PATIENCE) == "whole"
    fleet.app.backend.store_result("done", "first", "SUCCESS")
    run(fleet, fleet.echo, "second", task_id="done")
    assert fleet.app.backend.get_task_meta("done", cache=False)["result"] == "first"


def test_a_backend_that_forbids_scripts_is_asked_once(make_fleet, results):
    results.client.execute_command("ACL", "SETUSER", "plain", "on", ">secret", "~*", "&*", "+@all", "-@scripting")
    fleet = make_fleet(result_backend=results.url.replace("//", "//plain:secret@"))
    fleet.worker(pool="solo", size=1)
    assert [fleet.echo.delay(number).get(PATIENCE) for number in range(3)] == [0, 1, 2]
    assert results.client.info("commandstats")["cmdstat_evalsha"]["rejected_calls"] == 1
