"""Notes the attempts that Redis knows to be over. No later fault excuses a repeat of one."""

import contextlib
import threading
import time

from tests.harness.history import History

from .load import OUTAGES


class Observer:
    def __init__(self, path, tenancy, note):
        self._history, self._tenancy, self._note = History(path), tenancy, note
        self._lock, self._read = threading.Lock(), 0
        self._task_ids, self._steps, self._in_doubt = {}, {}, set()

    def run(self, is_over):
        while not is_over.wait(0.2):
            self.look()

    def look(self):
        """Returns the time. What had been reported a moment before it is noted."""
        with self._lock:
            self._read_history()
            settled = []
            with contextlib.suppress(*OUTAGES):
                for attempt in self._in_doubt:
                    task_id = self._task_ids.get(self._steps[attempt])
                    status = task_id and self._tenancy.status(task_id)
                    if status and status.state in ("COMPLETED", "FAILED", "CANCELLED"):
                        settled.append(attempt)
            self._in_doubt.difference_update(settled)
            self._note("settled", attempts=settled)
        return time.time()

    def _read_history(self):
        for event in self._history()[self._read :]:
            self._read += 1
            if event.kind == "send":
                self._task_ids.update({(event.family, step["part"]): step["id"] for step in event.steps})
            elif event.kind == "start":
                self._steps[event.attempt] = (event.family, event.part)
            elif event.kind == "end":
                self._in_doubt.add(event.attempt)
