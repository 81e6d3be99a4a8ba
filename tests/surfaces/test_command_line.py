import json
import subprocess
import sys
import urllib.request

import pytest
from celery.bin.celery import celery
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from tests import project
from tests.harness.processes import free_port, until
from tests.harness.simulation import ScriptWorker

HOSTILE = '[red]it\'s\x1b[2J\n"x"[/]'


@pytest.fixture
def fleet(make_fleet, monkeypatch):
    fleet = make_fleet(
        limited=[{"rate": "1/h", "name": "llm-tokens", "by": "user"}], slots={"cycle": "day", "every": 300, "items": 9}
    )
    monkeypatch.setattr(project, "app", fleet.app)

    def run(*words, code=0, stdin=None, columns=80):
        result = CliRunner().invoke(
            celery, ["-A", "tests.project:app", "tenancy", *words], input=stdin, env={"COLUMNS": str(columns)}
        )
        assert result.exit_code == code, result.output or result.exception
        return json.loads(result.stdout) if "--json" in words else result.output

    fleet.run = run
    return fleet


@pytest.mark.parametrize("columns", [80, 160])
def test_status_fits_the_terminal_and_shows_tenants_as_text(fleet, columns):
    for tenant in ("acme", "acme", HOSTILE, "x" * 256):
        fleet.keyed.delay(tenant)
    fleet.run("pause", "--tenant", "acme")
    output = fleet.run("status", columns=columns)
    assert max(map(len, output.splitlines())) <= columns
    assert "\x1b" not in output
    assert "[red]it's" in output
    assert next(line for line in output.splitlines() if line.startswith("acme")).split()[-1] == "paused"
    assert [(each["id"], each["waiting"]) for each in fleet.run("tenants", "--json")][:2] == [("acme", 2), (HOSTILE, 1)]
    assert fleet.run("status", "--json")["queues"][0]["held"] == 2
    assert "--offset 1" in fleet.run("tenants", "--limit", "1")


def test_why_answers_in_a_sentence_and_keeps_a_group_secret(fleet):
    first, second = (fleet.limited.delay(user="sk-live-0123456789") for _ in range(2))
    assert fleet.run("why", first.id) == "limited is waiting because no worker serves it in queue celery.\n"
    ScriptWorker(fleet.app).claim(5)
    assert fleet.run("why", first.id) == "limited is running.\n"
    assert fleet.run("why", second.id).startswith("limited is waiting 60 min for limit llm-tokens (group sk-l…")
    listed = fleet.run("limits", "llm-tokens", "5/h", "--group", "sk-live-0123456789")
    assert "5/h" in listed
    assert fleet.run("why", second.id, "--json")["reason"] == "queued"
    assert "0123456789" not in listed + fleet.run("metrics") + str(fleet.run("limits", "--json"))


def test_commands_that_destroy_ask_first(fleet):
    results = [fleet.keyed.delay("acme") for _ in range(3)]
    assert "Cancel the 3 waiting tasks of tenant 'acme'?" in fleet.run("clear", "--tenant", "acme", stdin="n\n", code=1)
    assert "--yes" in fleet.run("cancel", "--queue", "celery", code=1)
    assert "Cancelled keyed" in fleet.run("cancel", results[0].id)
    assert "already ended" in fleet.run("cancel", results[0].id, code=1)
    assert "Cancelled 2 tasks" in fleet.run("clear", "--tenant", "acme", stdin="y\n")
    assert fleet.run("clean", "--all", "--dry-run", "--json") == 3
    assert fleet.run("clean", "--max", "1", "--queue", "celery", "--yes", "--json") == 2
    assert fleet.run("clean", "--retention", "1 Hour", "--json") == 0
    fleet.keyed.delay("acme")
    assert fleet.run("release", "--yes", "--json") == fleet.redis.client.llen("celery") == 1


def test_tiers_overrides_and_slots(fleet):
    assert "is in tier pro" in fleet.run("set-tier", "acme", "PRO")
    fleet.run("override", "--tenant", "acme", "--rate-limit", "5/s", "--rate-limit", "99/m", "--ttl", "5m")
    shown = fleet.run("override", "acme", "--concurrency", "none")
    assert "concurrency=none, rate_limit=5/s, 99/m for 5 min" in shown
    assert fleet.run("tenants", "--json")[0]["override_ttls"] == {"rate_limit": pytest.approx(300, abs=30)}
    fleet.run("override", "acme", "--remove")
    fleet.run("set-tier", "acme", "--reset")
    assert fleet.run("tenants", "--json") == []
    fleet.sweep.apply()
    fleet.run("slots", "pause", "sweep")
    assert fleet.run("slots").splitlines()[-1].split()[:3] == ["sweep", "paused", "1/288"]
    fleet.run("slots", "resume", "sweep")
    fleet.run("slots", "reset", "sweep", "--yes")
    assert [(each["started"], each["paused"]) for each in fleet.run("slots", "--json")] == [(False, False)]


def test_doctor_says_how_to_mend_each_finding(fleet):
    fleet.work.apply_async(queue="forgotten")
    fleet.redis.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    remedies = " ".join(finding["remedy"] for finding in fleet.run("doctor", "--json", code=1))
    for remedy in ("-Q forgotten", "noeviction", "appendonly", "celery beat"):
        assert remedy in remedies
    fleet.redis.client.config_set("maxmemory-policy", "noeviction", "appendonly", "yes")
    ScriptWorker(fleet.app, ["forgotten"])
    fleet.sweep.apply()
    assert fleet.run("doctor") == "Nothing is wrong.\n"


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("set-tier acme gold", 4, "'gold' is unknown"),
        ("pause --queue nowhere", 4, "'nowhere' is unknown"),
        ("limits nothing 1/s", 4, "'nothing' is unknown"),
        ("why made-up", 4, "'made-up' is unknown"),
        ("cancel made-up", 4, "'made-up' is unknown"),
        ("slots pause swep", 4, "Did you mean 'sweep'"),
        ("pause", 2, "at least one"),
        ("override acme --rate-limit fast", 2, "'fast' is not a rate"),
        ("clean --retention soon", 2, "--retention must be a time"),
    ],
)
def test_bad_input_gives_one_line(fleet, words, code, message):
    (line,) = fleet.run(*words.split(), code=code).splitlines()
    assert message in line


def test_a_missing_app_and_an_unreachable_redis_give_one_line(make_fleet, tmp_path):
    no_app = subprocess.run(
        [sys.executable, "-m", "celery", "tenancy", "status"], capture_output=True, text=True, cwd=tmp_path
    )
    assert (no_app.returncode, no_app.stderr) == (2, "Error: Name the Celery app: celery -A proj tenancy ...\n")
    away = make_fleet().cli("tenancy", "status", broker_url=f"redis://:hunter2@127.0.0.1:{free_port()}/0")
    (line,) = away.stderr.splitlines()
    assert (away.returncode, "Cannot reach Redis at 127.0.0.1" in line, "hunter2" in line) == (3, True, False)


@pytest.mark.patch("purge.callback")
def test_celery_purge_covers_the_backlog(make_fleet):
    fleet = make_fleet(tenancy_tiers=None)
    results = [fleet.keyed.delay("acme"), fleet.work.apply_async(queue="kept")]
    assert fleet.cli("purge", stdin="n\n").returncode == 1
    assert "Purged 1 tasks from the tenancy backlog" in fleet.cli("purge", "-f", "-X", "kept").stdout
    assert [result.state for result in results] == ["REVOKED", "PENDING"]


def test_metrics_are_served_with_tenant_labels_bounded(fleet):
    for tenant in (HOSTILE, HOSTILE, *range(30)):
        fleet.limited.apply_async(kwargs={"user": "one"}, tenant=tenant)
    worker = ScriptWorker(fleet.app)
    worker.settle(*worker.claim(5))
    port = free_port()
    fleet.start("metrics", "tenancy", "metrics", "--port", port, "--tenants", 3).wait_for_log("Serving")
    scrape = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics")
    samples = [each for family in text_string_to_metric_families(scrape.read().decode()) for each in family.samples]

    def values(name):
        return {tuple(each.labels.values()): each.value for each in samples if each.name == f"celery_tenancy_{name}"}

    assert (values("waiting"), values("runnable")) == ({("celery",): 31}, {("celery",): 0})
    assert values("tier_held") == {("celery", "free"): 31}
    assert values("outcomes_total") == {("completed", "celery", "free"): 1}
    assert values("limit_hits_total")["llm-tokens", "celery", "free"] >= 30
    assert len(values("tenant_waiting")) == 3


def test_watch_keeps_up(fleet):
    watcher = fleet.start("watch", "tenancy", "status", "--watch", "--interval", 0.1)
    watcher.wait_for_log("No tenant has work")
    fleet.keyed.delay("newcomer")
    until(lambda: "newcomer" in watcher.log())
    fleet.redis.crash()
    watcher.wait_for_log("Cannot reach Redis")
    assert watcher.alive
