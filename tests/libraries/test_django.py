import os
import sys
import uuid

import pytest

from tests.harness.history import History
from tests.harness.processes import ROOT, Process, celery_command, until
from tests.harness.scenarios import run_scenario, scenarios_in

SHOP, SCHEMAS = "tests.libraries.shop_scenarios", "tests.libraries.schema_scenarios"


def test_a_django_project(cleanup, tmp_path, redis_server):
    history = History(tmp_path / "history")
    env = {"SITE_DATABASE": str(tmp_path / "db"), "SITE_REDIS": redis_server.url, "SITE_HISTORY": str(history.path)}

    def start(name, command):
        return cleanup(Process(command, tmp_path / f"{name}.log", env))

    view = start("view", [sys.executable, "-m", "tests.django_site.view"])
    assert view.popen.wait(60) == 0, view.log()
    start("worker", celery_command("tests.django_site", "worker", "-c", 1, "--without-mingle"))
    start("beat", celery_command("tests.django_site", "beat", "-S", "django"))
    until(lambda: history("greet") and len(history("item")) == 4, timeout=60)
    assert [(event.label, event.tenant, event.tier) for event in history("greet")] == [("committed", "acme", "basic")]
    assert [event.item for event in history("item")] == [0, 1, 2, 3]


def test_the_middleware(cleanup, tmp_path):
    run_scenario(cleanup, tmp_path, "tests.libraries.middleware_scenarios", "the_middleware")


@pytest.fixture(scope="session")
def postgres():
    from tests.harness.postgres import Postgres  # only this environment has its driver

    server = Postgres()
    yield server
    server.kill()


@pytest.fixture
def run_on_postgres(cleanup, tmp_path, redis_server, postgres):
    def run(module, name, **env):
        database = postgres.new_database(uuid.uuid4().hex)
        run_scenario(cleanup, tmp_path, module, name, REDIS_URL=redis_server.url, **database, **env)

    return run


@pytest.mark.postgres
@pytest.mark.parametrize("name", scenarios_in(SHOP))
def test_the_shop(run_on_postgres, name):
    run_on_postgres(SHOP, name, PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "examples/django_shop")]))


@pytest.mark.postgres
@pytest.mark.parametrize("name", scenarios_in(SCHEMAS))
def test_schemas(run_on_postgres, name):
    run_on_postgres(SCHEMAS, name, DJANGO_SETTINGS_MODULE="tests.libraries.schemas.settings")
