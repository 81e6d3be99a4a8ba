import http.server
import json
import runpy
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import closing, suppress
from datetime import datetime

import psutil
import pytest
from celery import _state as celery_state
from celery.exceptions import TaskRevokedError

from celery_tenancy import Tenancy
from tests.harness.processes import ROOT, Process, celery_command, free_port, until


@pytest.fixture
def start(cleanup, tmp_path, redis_server, monkeypatch):
    monkeypatch.setenv("REDIS_URL", redis_server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # Or the tasks of an example that a test loads would be added to every app that later tests make.
    monkeypatch.setattr("celery._state._on_app_finalizers", set(celery_state._on_app_finalizers))
    return lambda *command, **env: cleanup(Process(command, tmp_path / f"{time.time_ns()}.log", env))


def worker_of(example, *options):
    return celery_command(f"examples.{example}", "worker", "-c", 2, "--without-mingle", *options)


def post(port, path, body):
    """The status and the headers; None while nothing listens."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", data, timeout=30) as response:
            return response.status, response.headers
    except urllib.error.HTTPError as error:
        return error.code, error.headers
    except OSError:
        return None


def test_the_service(start, tmp_path):
    port, log = free_port(), tmp_path / "completed.log"
    log.touch()

    def run():
        service = start(sys.executable, "examples/user_limits_service/run.py", PORT=str(port), LOG_FILE=str(log))
        assert until(lambda: post(port, "/task", b"{not json"))[0] == 400
        return service

    def completed(user):
        lines = map(json.loads, log.read_text().splitlines())
        return [datetime.fromisoformat(line["completed_at"]).timestamp() for line in lines if line["user_id"] == user]

    def replicas():
        found = []
        for child in service.children():
            # The service may reap the one that crashed at any moment.
            with suppress(psutil.NoSuchProcess):
                found += [child] if "uvicorn" in child.cmdline() else []
        return found

    service = run()
    assert [post(port, "/task", body)[0] for body in ({}, [], {"user_id": ""}, {"user_id": 1.5})] == [400] * 4
    post(port, "/task", {"user_id": "first"})
    until(lambda: completed("first"), "a worker")
    sent = time.time()
    assert {post(port, "/task", {"user_id": "123"})[0] for _ in range(8)} == {202}
    until(lambda: len(completed("123")) >= 3)
    crashed = replicas()[0]
    crashed.kill()
    until(lambda: len(replicas()) == 2 and crashed not in replicas())
    assert until(lambda: post(port, "/task", {"user_id": "other"}))[0] == 202
    assert service.stop() == 0
    run()
    until(lambda: len(completed("123")) == 8 and completed("other"))
    # A slow machine only makes a task later, so this needs no allowance but for the log's milliseconds.
    assert [at for turn, at in enumerate(completed("123")) if at < sent + turn - 0.002] == []


def test_webhooks(start):
    calls = []

    class Vendor(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append((time.time(), json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(429 if len(calls) == 1 else 200)
            self.send_header("Retry-After", "1")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Vendor) as vendor:
        threading.Thread(target=vendor.serve_forever, daemon=True).start()
        port = free_port()
        start(sys.executable, "-m", "uvicorn", "examples.webhooks:web", "--port", port)
        assert until(lambda: post(port, "/acme/events", list(range(101))))[0] == 400
        answers = [post(port, "/small/events", [number]) for number in range(6)]
        assert [status for status, _ in answers] == [202] * 5 + [429]
        assert 0 < int(answers[-1][1]["Retry-After"]) <= 60
        assert {post(port, "/acme/events", list(range(60)))[0] for _ in range(2)} == {202}
        start(*worker_of("webhooks", "-P", "solo"), VENDOR_URL=f"http://127.0.0.1:{vendor.server_port}/")
        until(lambda: len(calls) == 8)
        vendor.shutdown()
    assert calls[1][0] - calls[0][0] >= 1
    first, second = [index for index, (_, call) in enumerate(calls) if index and call["account"] == "acme"]
    # The worker has one slot, so the first batch was admitted after the call before it.
    assert calls[second][0] - calls[first - 1][0] >= 0.999


def test_aborting(start, tmp_path):
    example = runpy.run_path(str(ROOT / "examples/aborting.py"))
    tenancy, path = Tenancy(example["app"]), tmp_path / "export"
    worker = start(*worker_of("aborting"))
    assert example["mine"].delay(2).get(30) == 286

    mining = example["mine"].delay(40)
    until(lambda: tenancy.status(mining.id).state == "RUNNING")
    mining.revoke()
    with pytest.raises(TaskRevokedError):
        mining.get(20)

    printed = subprocess.run([sys.executable, "-m", "examples.aborting"], cwd=ROOT, capture_output=True, timeout=60)
    assert printed.stdout.endswith(b"REVOKED\n")

    exporting = example["export"].delay(str(path), 100, 0.03)
    until(lambda: path.exists() and path.stat().st_size)
    worker.stop()
    assert tenancy.status(exporting.id).state == "PENDING"
    start(*worker_of("aborting"))
    assert exporting.get(30) == 100
    assert path.read_text().splitlines() == [f"page {page}" for page in range(100)]
    example["app"].backend.result_consumer.cancel_for = lambda task_id: None


def test_the_digest_and_the_migration(start, tmp_path):
    env = {"DATABASE": str(tmp_path / "users.sqlite3"), "CYCLE_SECONDS": "2.4"}
    assert start(sys.executable, "-m", "examples.slots", **env).popen.wait(60) == 0
    start(*worker_of("slots", "-B", "-s", tmp_path / "schedule"), **env)
    with closing(sqlite3.connect(env["DATABASE"], timeout=30)) as database:

        def column(query):
            return [row[0] for row in database.execute(query)]

        until(lambda: column("SELECT 1 FROM outbox WHERE cycle = 2") and column("SELECT 1 FROM migrations"), timeout=90)
        for cycle in (0, 1):
            assert sorted(column(f"SELECT user_id FROM outbox WHERE cycle = {cycle}")) == list(range(1, 201))
        assert column("SELECT rows FROM migrations") == [200]
        assert column("SELECT count(*) FROM users WHERE email != lower(email)") == [0]


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("keys", ["True acme is in sync", "indexed: {3}", "placed paid shipped"]),
        ("costs", ["9500 tokens are left"]),
        ("preemption", ["The receipt took"]),
    ],
    ids=["keys", "costs", "preemption"],
)
def test_what_an_example_prints(start, example, expected):
    start(*worker_of(example, "-P", "threads"))
    script = start(sys.executable, "-m", f"examples.{example}")
    assert script.popen.wait(90) == 0
    assert [text for text in expected if text not in script.log()] == []
