"""The last release with stored format 1, taken from the git history and run in processes of its own."""

import itertools
import json
import os
import subprocess
import sys

from tests.harness.processes import ROOT, Process, celery_command

COMMIT = "ddfe493"

#: Runs each line that it is sent, and answers with the value of its last expression.
SENDER = """
import ast, json, sys
import redis
from celery import chain, chord, group
import celery_tenancy as ct
from tests.project import app

app.set_current()
client = redis.Redis.from_url(app.conf.get("tenancy_redis_url") or app.conf.broker_url)
names = {**globals(), **app.tasks, "tenancy": ct.Tenancy(app)}
for line in sys.stdin:
    *steps, last = ast.parse(json.loads(line)).body
    try:
        exec(compile(ast.Module(steps, []), "sent", "exec"), names)
        answer = {"value": eval(compile(ast.Expression(last.value), "sent", "eval"), names)}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(answer, default=str), flush=True)
"""


class OldError(Exception):
    """What the old code raised, as its name and its text."""


def check_out(folder):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


class Release:
    """The old code, with the settings and the history of ``fleet``. Calling it runs Python in an old sender."""

    def __init__(self, folder, fleet):
        self._folder, self._fleet, self._numbers = folder, fleet, itertools.count(1)
        self._env = {**fleet.env(), "PYTHONPATH": str(folder)}
        self._sender = subprocess.Popen(
            [sys.executable, "-c", SENDER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env={**os.environ, **self._env},
        )

    def __call__(self, code):
        print(json.dumps(code), file=self._sender.stdin, flush=True)
        answer = json.loads(self._sender.stdout.readline())
        if "error" in answer:
            raise OldError(answer["error"])
        return answer["value"]

    def worker(self, *options, size=4):
        name, fleet = f"old{next(self._numbers)}", self._fleet
        words = ["worker", "-n", f"{name}@test", "-P", "threads", "-c", size, "-l", "INFO", *options]
        command = celery_command("tests.project:app", *words, "--without-mingle", "--without-gossip")
        worker = Process(command, fleet.folder / f"{name}.log", self._env, cwd=self._folder)
        worker.hostname = f"{name}@test"
        fleet.processes.append(worker)
        fleet.wait_ready(worker)
        return worker

    def kill(self):
        self._sender.kill()
        self._sender.communicate()
