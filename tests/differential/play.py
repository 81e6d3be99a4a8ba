"""Plays one site's scenarios on one side. It runs as a program, so that the plain side never imports the package."""

import json
import queue
import sys
import threading
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from celery import uuid

from tests.harness.fleet import Fleet
from tests.harness.processes import PATIENCE, Process, until

from . import tasks
from .observations import BROKE, observe
from .project import has_package
from .table import SCENARIOS, SITES


class Stage:
    """What a scenario acts on."""

    def __init__(self, fleet, site):
        self.fleet, self._queues = fleet, [each.split(",")[0] for each in site.workers]
        self._history, self._line = fleet.history.path.open("rb"), b""
        self._fences = queue.SimpleQueue()
        #: A record belongs to the scenario in which its task was first seen.
        self._owners, self.records = {}, defaultdict(list)
        self._listen()

    def _listen(self):
        def on_event(event):
            if not event.get("uuid", tasks.FENCE).startswith(tasks.FENCE):
                tasks.note(self.fleet.app, "event", id=event["uuid"], name=event["type"], fields=event)
            elif event["type"] == "task-succeeded":
                self._fences.put(event)

        def capture():
            with self.fleet.app.connection_for_read() as connection:
                receiver = self.fleet.app.events.Receiver(connection, handlers={"*": on_event})
                receiver.on_consume_ready = lambda *_, **__: is_listening.set()
                receiver.capture(wakeup=False)

        is_listening = threading.Event()
        threading.Thread(target=capture, daemon=True).start()
        assert is_listening.wait(PATIENCE)

    def _read(self):
        """Returns whether there was anything new."""
        *lines, self._line = (self._line + self._history.read()).split(b"\n")
        for line in lines:
            record = SimpleNamespace(**json.loads(line))
            if record.kind != "ready":
                self.records[self._owners.setdefault(record.id, self.name)].append(record)
        return bool(lines)

    def _fence(self):
        """Each worker runs one task at a time, so by this one's last event it has told of the earlier ones."""
        for name in self._queues:
            self.fleet.fence.apply_async(queue=name, task_id=tasks.FENCE + uuid())
            self._fences.get(timeout=PATIENCE)

    def play(self, scenario):
        self.app = self.fleet.make_app(changes=scenario.sender) if scenario.sender else self.fleet.app
        self.app.set_current()
        self.name, self.task = scenario.name, self.app.tasks[scenario.name]
        try:
            outcome = scenario.act(self)
        except Exception as error:
            outcome = {BROKE: repr(error)}
        self.open_gate()
        self._read()
        self._fence()
        while self._read():
            self._fence()
        return outcome

    def get(self, result):
        """The result's value or error."""
        return result.get(PATIENCE, propagate=False, interval=0.01)

    def wait(self, kind, result, count=1, name=None):
        def found():
            self._read()
            seen = [each for each in self.records[self.name] if (each.kind, each.id) == (kind, result.id)]
            seen = [each for each in seen if name is None or each.name == name]
            return len(seen) >= count and seen

        return until(found)

    def ended(self, result, count=1):
        """For a task that stores no result."""
        self.wait("signal", result, count, name="task_postrun")

    def running(self, **options):
        """Sends a task that runs until ``open_gate``."""
        result = self.task.apply_async(kwargs={"do": "wait_for_gate"}, **options)
        self.wait("request", result)
        self.wait("event", result, name="task-started")
        return result

    def open_gate(self):
        tasks.flag(self.app, self.name).touch()

    def ask(self, command, **arguments):
        """The first worker's reply to a remote control command."""
        replies = self.app.control.broadcast(command, arguments, ["worker1@test"], reply=True, timeout=PATIENCE)
        return replies[0]["worker1@test"]

    def serve(self, name):
        self.ask("add_consumer", queue=name)
        # It ends the worker's wait on its old queues.
        self._fence()


def main(side, site, url, folder, *names):
    config = {"side": side, "site": site, "broker_url": url, "result_backend": url}
    with Fleet(folder, "tests.differential.project", **config) as fleet:
        for number, queues in enumerate(SITES[site].workers, 1):
            command = [sys.executable, "-m", fleet.project, f"worker{number}@test", queues, SITES[site].pool]
            fleet.processes.append(Process(command, fleet.folder / f"worker{number}.log", fleet.env()))
        for worker in fleet.processes:
            fleet.wait_ready(worker)
        stage = Stage(fleet, SITES[site])
        outcomes = {each.name: stage.play(each) for each in SCENARIOS if each.name in names}
        observed = {name: observe(fleet.app, outcome, stage.records[name]) for name, outcome in outcomes.items()}
    assert {has_package(), *(each.has_package for each in fleet.history("ready"))} == {side != "plain"}
    Path(folder, "observed.json").write_text(json.dumps(observed))


if __name__ == "__main__":
    main(*sys.argv[1:])
