"""Tests that each need a process of their own, because Django or an SDK changes the one that it runs in.

A module of scenarios has functions whose names start with ``check_``, and ends with ``main(globals())``.
"""

import contextlib
import os
import re
import sys
from pathlib import Path

from .processes import PATIENCE, ROOT, Process, celery_command


def scenarios_in(module):
    """Read from its text, since importing it is what must not happen here."""
    source = (ROOT / f"{module.replace('.', '/')}.py").read_text()
    return re.findall(r"^def check_(\w+)", source, re.MULTILINE)


def run_scenario(cleanup, folder, module, name, **env):
    command = [sys.executable, "-m", module, name]
    process = cleanup(Process(command, folder / "scenario.log", {"SCENARIO_FOLDER": str(folder), **env}))
    assert process.popen.wait(PATIENCE + 20) == 0, process.log()


def scenario_folder():
    return Path(os.environ["SCENARIO_FOLDER"])


@contextlib.contextmanager
def worker_of(app, *options):
    words = ["worker", "-l", "INFO", "--without-mingle", "--without-gossip", *options]
    worker = Process(celery_command(app, *words), scenario_folder() / "worker.log")
    try:
        worker.wait_for_log(" ready.")
        yield worker
    finally:
        worker.kill()
        print(worker.log())


def main(names):
    if names["__name__"] == "__main__":
        names[f"check_{sys.argv[1]}"]()
