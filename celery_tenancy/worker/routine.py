"""Running something soon, from any thread or signal handler, on a thread of its own or on the event loop."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import selectors
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from celery.platforms import EX_FAILURE
from celery.worker import state
from kombu.exceptions import OperationalError

from ..model.errors import FormatError

logger = logging.getLogger(__name__)

RETRY_SECONDS, STOP_SECONDS = 0.5, 3

#: Does some work, and returns the seconds after which it wants to run again, if it does.
Work = Callable[[], float | None]


def start_native_thread(target: Callable[[], None], name: str) -> None:
    """A thread of the system's, even under gevent, where a busy task would starve a greenlet."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        monkey.get_original("_thread", "start_new_thread")(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()


class Routine:
    """Runs ``work`` after each ``poke``. Pokes that come together cost one run."""

    def __init__(self, name: str, work: Work) -> None:
        self.name, self._work = name, work
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self.poked = self.stopped = self._failing = self.is_working = False
        self._hub: Any = None
        self._timer: Any = None
        self._timer_at = math.inf

    def poke(self) -> None:
        if not self.poked:
            self.poked = True
            os.write(self._writer, b".")

    def stop(self) -> None:
        """Returns once no run is under way, or after a few seconds."""
        self.stopped = True
        self.poke()
        deadline = time.monotonic() + STOP_SECONDS
        while self.is_working and time.monotonic() < deadline:
            time.sleep(0.005)

    def close(self) -> None:
        # It stays poked, so that nothing writes to the pipe again.
        self.stopped = self.poked = True
        os.close(self._reader)
        os.close(self._writer)

    def step(self) -> float | None:
        """Runs ``work`` once."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._reader, 4096)
        self.poked, self.is_working = False, True
        try:
            return None if self.stopped else self._work()
        finally:
            self.is_working = False

    def run(self) -> float | None:
        """Like ``step``, but an error is logged, and leads to another try."""
        try:
            pause = self.step()
        except OperationalError as error:
            if not self._failing:
                logger.warning("%s waits: %s", self.name, error)
            self._failing = True
            return RETRY_SECONDS
        except FormatError as error:
            if state.should_stop is None:
                # First, since another thread may get here while this one writes the log.
                state.should_stop = EX_FAILURE  # type: ignore[assignment]
                logger.critical("This worker stops. %s", error)
            return None
        except Exception:
            logger.exception("%s failed, and tries again.", self.name)
            return RETRY_SECONDS
        self._failing = False
        return pause

    def start_thread(self, *others: Routine, native: bool = False) -> None:
        """The ``others`` take turns with it on the same thread."""
        loop = partial(_take_turns, (self, *others))
        if native:
            start_native_thread(loop, self.name)
        else:
            threading.Thread(target=loop, name=self.name, daemon=True).start()

    def fileno(self) -> int:
        return self._reader

    def attach(self, hub: Any) -> None:
        """Runs on the worker's event loop instead. A pipe wakes it, because ``call_soon`` may not."""
        self._hub, self._timer_at = hub, math.inf
        hub.add_reader(self._reader, self.run_on_hub)
        self.poke()

    def run_on_hub(self) -> None:
        pause = self.run()
        if pause == 0:
            self.poke()
        elif pause is not None and time.monotonic() + pause < self._timer_at:
            if self._timer:
                self._timer.cancel()
            pause = min(pause, 60)
            self._timer, self._timer_at = self._hub.call_later(pause, self._on_timer), time.monotonic() + pause

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.poke()


def _take_turns(routines: Sequence[Routine]) -> None:
    due = dict.fromkeys(routines, 0.0)
    with selectors.DefaultSelector() as selector:
        for routine in routines:
            selector.register(routine, selectors.EVENT_READ)
        while not all(routine.stopped for routine in routines):
            woken = {key.fileobj for key, _ in selector.select(min(min(due.values()) - time.monotonic(), 3600))}
            for routine in routines:
                if routine in woken or due[routine] <= time.monotonic():
                    pause = routine.run()
                    due[routine] = math.inf if pause is None else time.monotonic() + pause
