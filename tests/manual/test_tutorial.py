"""The tutorial's commands print what it shows, but for the figures. The clock is stopped, so no step is a race."""

import re
import shlex
import sys
from types import ModuleType

import pytest
from celery import _state as celery_state
from celery.bin.celery import celery
from click.testing import CliRunner

from celery_tenancy.model.outcomes import Failed
from tests.harness.processes import ROOT
from tests.harness.simulation import ScriptWorker, skip_ahead, stop_clock

from .test_docs import samples

PAGE = ROOT / "docs" / "tutorial.rst"


@pytest.fixture
def proj(redis_server, monkeypatch):
    # Or its tasks would be added to every app that later tests make.
    monkeypatch.setattr("celery._state._on_app_finalizers", set(celery_state._on_app_finalizers))
    module = ModuleType("proj")
    monkeypatch.setitem(sys.modules, "proj", module)
    exec("".join(samples(PAGE, "python")).replace("redis://localhost:6379/0", redis_server.url), vars(module))
    stop_clock(module.app)
    return module


def without_figures(text):
    text = re.sub(r"[0-9a-f-]{36}|\d+(\.\d+)?", "0", text)
    # The page leaves out the rule under a table's head.
    return [line.split() for line in text.splitlines() if line.strip("─ ")]


def test_the_commands_print_what_the_page_shows(proj):
    worker, sends = ScriptWorker(proj.app), iter(re.findall(r'python -c "(.*)"', PAGE.read_text()))
    steps = re.findall(r"^\$ celery (.*)\n((?:(?!\$).*\n)*)", "".join(samples(PAGE, "console")), re.MULTILINE)

    def send():
        printed = []
        exec(next(sends), {"print": printed.append})
        return printed

    def check(name, task_id=""):
        command, shown = steps.pop(0)
        assert name in command
        result = CliRunner().invoke(celery, shlex.split(command.replace("TASK_ID", task_id)))
        assert result.exit_code == 0, result.output
        assert not shown.strip() or without_figures(result.output) == without_figures(shown), result.output

    send()
    running = worker.claim(2)
    skip_ahead(worker.store, 0.5)
    check("status")
    check("set-tier")
    send()
    check("clear")
    worker.claim(0, [worker.settlement(claim) for claim in running])

    last = send()[-1]
    assert len(worker.run(3, slots=2, within=0.5)) == 2
    check("why", last.id)

    send()
    (broken,) = worker.claim()
    with pytest.raises(ConnectionError) as raised:
        proj.deliver.run(*broken.attempt.request.args)
    worker.settle(broken, Failed.of(raised.value))
    check("failed")
    check("replay")
    assert not steps
