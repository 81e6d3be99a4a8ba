"""Tasks that go wrong, for ``make_fleet(extend=FAULTY)``."""

import os
import signal
import subprocess
import sys
import time

from celery import signals

import celery_tenancy as ct
from tests.harness.history import History

FAULTY = "tests.worker.faulty:extend"


def extend(project):
    task, note, noted, config = project.task, project.note, project.noted, project.config
    history, ballast = History(config["history"]), []

    def wait_for(gate):
        while not project.is_open(gate):
            time.sleep(0.005)

    @task(name="poison", base=ct.TenantTask, bind=True)
    def poison(self, victim):
        with noted(self, "poison"):
            # Long enough for the other slots to fill.
            time.sleep(0.1)
            os.kill(os.getppid() if victim == "parent" else os.getpid(), signal.SIGKILL)
            time.sleep(60)

    @task(name="spawns", base=ct.TenantTask, bind=True)
    def spawns(self, gate=None):
        program = "import os, sys, time\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.01)"
        child = subprocess.Popen([sys.executable, "-c", program, os.path.join(config["folder"], gate or "never")])
        note("spawned", child=child.pid)
        return child.wait() if gate else None

    @task(name="grows", base=ct.TenantTask, bind=True)
    def grows(self, label):
        with noted(self, label):
            ballast.append(b"x" * 150 * 2**20)

    @task(name="varies", base=ct.TenantTask, bind=True)
    def varies(self, gate):
        """Each run returns another value."""
        with noted(self):
            run = len(history("start", id=self.request.id))
            wait_for(gate)
        return f"run {run}"

    @task(name="large", base=ct.TenantTask, bind=True)
    def large(self):
        with noted(self):
            return "x" * 100_000

    class DiesOnceStored(ct.TenantTask):
        def on_success(self, *_):
            os.kill(os.getpid(), signal.SIGKILL)

    @task(name="dies_once_stored", base=DiesOnceStored, max_deliveries=1)
    def dies_once_stored():
        return 7

    def start_slowly(**_):
        time.sleep(config["child_seconds"])
        note("child up")

    def on_revoked(request, **_):
        note("revoked", id=request.id, args=request.args)

    if "FLEET_CONFIG" in os.environ:
        signals.task_revoked.connect(on_revoked, weak=False)
        if "child_seconds" in config:
            signals.worker_process_init.connect(start_slowly, weak=False)
