"""Driving the upgrade. It keeps nothing of its own, so any number of processes may run it, and die at any point."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..app.extension import extension_of
from ..model.errors import FormatError
from ..model.reports import Finding
from ..model.scopes import Scope
from ..model.text import counted
from ..store import removal, slots
from . import jobs, old

logger = logging.getLogger(__name__)

#: Format 1 is closed once its code has written nothing for this many seconds.
SILENCE = 86_400
#: The pause after a page, as a part of the time that it took. It leaves Redis to its other clients.
REST = 0.25


class Progress(NamedTuple):
    """As ``migrate/step.lua`` returns it."""

    state: str
    wait: float
    marks: Sequence[str] = ()
    has_jobs: bool = False
    #: The queues whose jobs stay in format 1, for old workers.
    kept_queues: Sequence[str] = ()
    #: The milliseconds since old code last wrote.
    quiet: float = 0

    @property
    def is_under_way(self) -> bool:
        return self.state not in ("none", "closed")


class Upgrade:
    def __init__(self, app: Any, lease: float | None = None) -> None:
        """A worker gives its ``lease``, and then takes back the jobs of old workers that died."""
        self._app, self._store, self._lease = app, extension_of(app).store, lease
        self._progress = Progress("none", 0)
        self._is_busy, self._look_at = False, 0.0

    def _call(self, *, is_busy: bool = True, silence: float = SILENCE, processor: str | None = None) -> Progress:
        request = (is_busy, silence * 1000, self._progress.marks, processor or False)
        progress = Progress(*self._store.call("migrate/step", request))
        if progress.marks:
            removal.revoke(self._store, progress.marks)
        if self._lease and progress.is_under_way != self._progress.is_under_way:
            logger.info("The upgrade from stored format 1 is %s.", "under way" if progress.is_under_way else "over")
        self._progress = progress
        return progress

    def _page(self, *, is_busy: bool = True, silence: float = SILENCE) -> bool:
        """Returns whether there is more to do at once."""
        progress = self._call(is_busy=is_busy, silence=silence)
        return (progress.has_jobs and jobs.move_page(self._app, self._store, self._lease)) or not progress.wait

    def step(self) -> float | None:
        """A worker's routine: one page, and the seconds until the next."""
        began = time.monotonic()
        self._is_busy = self._page(is_busy=self._is_busy or self._progress.wait < 50)
        if self._is_busy:
            return (time.monotonic() - began) * REST
        if self._progress.state == "none":
            # An old sender may yet turn up. This is as often as the lease is renewed.
            return self._lease and self._lease / 5
        return None if self._progress.state == "closed" else self._progress.wait / 1000

    def catch_up(self, seconds: float = math.inf) -> None:
        """Moves all that can be moved now, for at most about this long."""
        deadline = time.monotonic() + seconds
        while self._progress.state != "closed" and self._page() and time.monotonic() < deadline:
            pass

    def keep_up(self) -> None:
        """Before a report or a command, since there may be no new worker yet. It looks as often as a worker would."""
        if time.monotonic() >= self._look_at:
            self.catch_up(seconds=1)
            self._look_at = time.monotonic() + self._progress.wait / 1000

    def require_moved(self, scope: Scope) -> None:
        """For a command that takes out all of a scope's waiting tasks, which it can do only in format 2."""
        self.catch_up()
        for lane in old.lanes_in(self._store, scope).values() if self._progress.kept_queues else ():
            if lane["waiting"] + lane["scheduled"] and lane["queue"] in self._progress.kept_queues:
                raise FormatError(
                    f"Workers of the previous release still have the tasks of the queue {lane['queue']!r}, in stored"
                    " format 1. Replace those workers first, or use the previous release's command."
                )

    def abort_running(self, scope: Scope) -> int:
        """Revokes what old workers are running, and returns the count."""
        ids = old.running_in(self._store, scope) if self._progress.is_under_way else []
        removal.revoke(self._store, [removal.id_mark(each) for each in ids])
        return len(ids)

    def slot_state(self, name: str) -> slots.SlotState:
        """From whichever format has the processor. Looking does not take it from old workers."""
        state = slots.read(self._store, name)
        if state.progress is None and self._progress.is_under_way:
            return old.slot_state(self._store, name) or state
        return state

    def take_processor(self, name: str) -> None:
        """From now on only new workers run this slot processor, and so see what is set for it."""
        if self._call(processor=name).state == "running":
            raise FormatError(f"A worker of the previous release is running {name}. Try again when its slot is done.")

    def finish(self) -> bool:
        """Closes format 1 now. Returns False if there is none to close."""
        self.catch_up()
        if not self._progress.is_under_way:
            return False
        while self._progress.is_under_way:
            if hosts := old.hostnames(self._store):
                raise FormatError(
                    f"Workers of the previous release are still there: {', '.join(hosts[:5])}. Stop them first."
                    " One that has died is forgotten once a new worker has run for a lease."
                )
            if not self._page(silence=0) and self._progress.is_under_way:
                time.sleep(self._progress.wait / 1000)
        return True

    def findings(self) -> Iterator[Finding]:
        progress = self._call()
        if not progress.is_under_way:
            return
        if hosts := old.hostnames(self._store):
            kept = f" They keep the tasks of {', '.join(sorted(progress.kept_queues))}." if progress.kept_queues else ""
            problem = f"The previous release still has {counted(len(hosts), 'worker')}, such as {hosts[0]}.{kept}"
            yield Finding("warning", problem, "Replace them with workers of this release.")
        else:
            yield Finding(
                "warning",
                f"Stored format 1 is still open, with {counted(old.job_count(self._store), 'task')} to move."
                f" The previous release last wrote to it at most {progress.quiet / 1000:.0f} s ago.",
                "It closes after a day of silence. Once every sender is upgraded, you can run:"
                " celery -A APP tenancy finish-upgrade",
            )
