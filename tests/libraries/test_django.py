import sys

from tests.harness.history import History
from tests.harness.processes import Process, celery_command, until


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
