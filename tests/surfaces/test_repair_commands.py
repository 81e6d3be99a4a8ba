import csv
import io

from celery_tenancy import Tenancy
from celery_tenancy.model.outcomes import Failed
from tests.harness.simulation import ScriptWorker

from .test_command_line import HOSTILE, fleet  # noqa: F401


def test_failures_are_listed_replayed_and_counted_as_text(fleet):  # noqa: F811
    formula = "=cmd|' /C calc'!A0"
    failed = [fleet.keyed.delay(tenant) for tenant in (HOSTILE, formula, formula)]
    worker = ScriptWorker(fleet.app)
    for claim in worker.claim(3):
        worker.settle(claim, Failed("HTTPError", HOSTILE, HOSTILE))
    waiting = fleet.keyed.delay(HOSTILE)

    shown = [fleet.run(*words, columns=200) for words in (["tasks"], ["failed"], ["failed", failed[0].id], ["usage"])]
    assert all("[red]it's" in each and "\x1b" not in each for each in shown)
    assert [each["id"] for each in fleet.run("tasks", "--state", "pending", "--json")] == [waiting.id]
    assert [each["count"] for each in fleet.run("failed", "--by-error", "--json")] == [3]

    rows = list(csv.DictReader(io.StringIO(fleet.run("usage", "--csv"))))
    assert {"tenant": f"'{formula}", "runs": "2", "failures": "2"}.items() <= rows[0].items()

    fleet.run("replay", code=2)
    assert fleet.run("replay", "--tenant", formula, "--dry-run") == "Would replay 2 failed tasks.\n"
    fleet.run("replay", "--tenant", formula, stdin="n\n", code=1)
    assert fleet.run("replay", "--tenant", formula, "--yes", "--json") == 2
    fleet.run("discard", failed[0].id)
    fleet.run("discard", failed[0].id, code=4)
    assert Tenancy(fleet.app).failed() == []
    assert [each["action"] for each in fleet.run("actions", "--json")] == ["discard", "replay_all"]
