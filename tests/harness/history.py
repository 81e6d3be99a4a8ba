"""What tasks did, in a file, so that the record outlives both workers and Redis."""

import json
import os
import time
from bisect import bisect_left
from pathlib import Path
from types import SimpleNamespace


def record(path, kind, **fields):
    line = json.dumps({"kind": kind, "at": time.time(), "pid": os.getpid(), **fields}) + "\n"
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, line.encode())
    os.close(descriptor)


class History:
    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()
        self._events, self._offset = [], 0

    def __call__(self, kind=None, **wanted):
        with self.path.open("rb") as file:
            file.seek(self._offset)
            text = file.read()
        whole = text[: text.rfind(b"\n") + 1]
        self._offset += len(whole)
        self._events += [SimpleNamespace(**json.loads(line)) for line in whole.splitlines()]
        if kind:
            wanted["kind"] = kind
        return [each for each in self._events if all(getattr(each, key, None) == wanted[key] for key in wanted)]


def most_in_window(events, seconds, weight=lambda event: 1):
    events = sorted(events, key=lambda event: event.at)
    times, totals = [event.at for event in events], [0]
    for event in events:
        totals.append(totals[-1] + weight(event))
    return max((totals[bisect_left(times, at + seconds)] - totals[index] for index, at in enumerate(times)), default=0)


def most_admitted(starts, seconds):
    """The most tasks that Redis admitted in any window of this length, by its own clock. It needs no allowance."""
    return most_in_window([SimpleNamespace(at=round(each.admitted * 1000)) for each in starts], round(seconds * 1000))


def most_at_once(events):
    """From "start" and "end" events."""
    running = most = 0
    for event in sorted(events, key=lambda event: event.at):
        running += {"start": 1, "end": -1}.get(event.kind, 0)
        most = max(most, running)
    return most
