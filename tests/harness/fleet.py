import importlib
import itertools
import json
import os
import subprocess
import tempfile
from pathlib import Path

from .history import History
from .processes import PATIENCE, ROOT, Process, celery_command, until

CONFIG_VARIABLE = "FLEET_CONFIG"


def configured_app(make_app):
    """For a project module's ``app``: the configuration comes from the fleet that started the process."""
    return make_app(json.loads(os.environ[CONFIG_VARIABLE])) if CONFIG_VARIABLE in os.environ else None


class Fleet:
    """One project's app in this process, and its workers and beats in others.

    The project is a module with ``make_app(config)`` and ``app = configured_app(make_app)``.
    """

    def __init__(self, folder, project, **config):
        self.folder, self.project = Path(tempfile.mkdtemp(dir=folder, prefix="fleet-")), project
        self.history = History(self.folder / "history")
        self.config = {"history": str(self.history.path), "folder": str(self.folder), **config}
        self.app = self.make_app()
        self.processes = []
        self._numbers = itertools.count(1)

    def make_app(self, **changes):
        return importlib.import_module(self.project).make_app({**self.config, **changes})

    def __getattr__(self, name):
        if name in self.app.tasks:
            return self.app.tasks[name]
        raise AttributeError(name)

    def env(self, **changes):
        return {CONFIG_VARIABLE: json.dumps({**self.config, **changes})}

    def start(self, name, *words, env=None, **changes):
        command = celery_command(f"{self.project}:app", *words)
        self.processes.append(Process(command, self.folder / f"{name}.log", {**self.env(**changes), **(env or {})}))
        return self.processes[-1]

    def worker(self, *options, pool="threads", size=4, wait=True, level="INFO", env=None, **changes):
        name = f"worker{next(self._numbers)}"
        words = ["worker", "-n", f"{name}@test", "-P", pool, "-c", size, "-l", level, *options]
        worker = self.start(name, *words, "--without-mingle", "--without-gossip", env=env, **changes)
        worker.hostname = f"{name}@test"
        if wait:
            self.wait_ready(worker)
        return worker

    def wait_ready(self, worker):
        until(
            lambda: self.history("ready", pid=worker.pid) or not worker.alive, "the worker to start", max(PATIENCE, 90)
        )
        if not worker.alive:
            raise RuntimeError(f"The worker exited:\n{worker.log()}")

    def wait_listening(self, *workers):
        """A worker is ready a moment before it has subscribed to broadcasts."""
        for name in (worker.hostname for worker in workers):
            until(lambda name=name: self.app.control.ping([name], timeout=0.5), f"{name} to hear broadcasts")

    def wait_active(self, worker):
        """The ids of the tasks that the worker knows have started. It learns that a moment after the start."""
        inspect = self.app.control.inspect([worker.hostname], timeout=10)
        active = until(lambda: (inspect.active() or {}).get(worker.hostname), "an active task")
        return [each["id"] for each in active]

    def workers(self, count, *options, **more):
        started = [self.worker(*options, wait=False, **more) for _ in range(count)]
        for worker in started:
            self.wait_ready(worker)
        return started

    def beat(self, *options, **changes):
        name = f"beat{next(self._numbers)}"
        return self.start(name, "beat", "-s", self.folder / name, "-l", "INFO", *options, **changes)

    def cli(self, *words, stdin="", env=None, **changes):
        return subprocess.run(
            celery_command(f"{self.project}:app", *map(str, words)),
            input=stdin,
            text=True,
            capture_output=True,
            cwd=ROOT,
            env={**os.environ, **self.env(**changes), **(env or {})},
        )

    def wait(self, kind, count=1, timeout=PATIENCE, **wanted):
        """The events of this kind, once there are ``count`` of them. More may follow, so it proves no upper bound."""
        until(lambda: len(self.history(kind, **wanted)) >= count, f"{count} of {kind} {wanted}", timeout)
        return self.history(kind, **wanted)

    def close(self):
        for process in self.processes:
            process.kill()
        # A result that is collected after its Redis is gone would try to unsubscribe for 20 seconds.
        if hasattr(self.app.backend, "result_consumer"):
            self.app.backend.result_consumer.cancel_for = lambda task_id: None
        self.app.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
