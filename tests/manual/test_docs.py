"""The manual's samples, run on a real Redis."""

import re
import shlex
import textwrap

import pytest
from celery import _state as celery_state
from celery.bin.celery import celery
from click.testing import CliRunner

from celery_tenancy.model.settings import _SETTINGS, is_setting, parse_settings
from tests import project
from tests.harness.processes import ROOT

PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").glob("*.rst"))]


def samples(page, language):
    blocks = re.findall(rf"^( *)\.\. code-block:: {language}\n\n((?:\1   .*\n|\n)+)", page.read_text(), re.MULTILINE)
    return [textwrap.dedent(block) for _, block in blocks]


def with_samples(language, containing=""):
    pages = [page for page in PAGES if any(containing in sample for sample in samples(page, language))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@with_samples("python")
def test_python_samples_run(page, redis_server, monkeypatch):
    # Or each sample's tasks would be added to every app that later tests make.
    monkeypatch.setattr("celery._state._on_app_finalizers", set(celery_state._on_app_finalizers))
    namespace = {"__name__": f"sample_{page.stem}"}
    for sample in samples(page, "python"):
        exec(sample.replace("redis://localhost:6379/0", redis_server.url), namespace)
        settings = [(name, value) for name, value in namespace.items() if is_setting(name) and name != "tenancy"]
        parse_settings((name, value) for name, value in settings if name.islower())


@with_samples("console", containing="-A proj tenancy")
def test_commands_run(page, make_fleet, monkeypatch):
    fleet = make_fleet(
        limited=[{"rate": "1/s", "name": "llm-tokens"}],
        slots={"cycle": "day", "every": 300, "items": 1},
    )
    monkeypatch.setattr(project, "app", fleet.app)
    task_id = fleet.work.delay().id
    for command in re.findall(r"^\$ celery -A proj (tenancy .*)", "".join(samples(page, "console")), re.MULTILINE):
        words = shlex.split(command.replace("TASK_ID", task_id).replace("digest", "sweep"))
        result = CliRunner().invoke(celery, ["-A", "tests.project:app", *words])
        assert result.exit_code == (1 if "doctor" in words else 0), (command, result.output)


def test_every_setting_is_documented():
    assert set(re.findall(r"tenancy_\w+", (ROOT / "docs/settings.rst").read_text())) == set(_SETTINGS)
