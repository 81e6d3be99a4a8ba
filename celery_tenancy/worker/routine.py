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
from collections.abc import Callable
from typing import Any

from kombu.exceptions import OperationalError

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
        self.poked = self._stopped = self._failing = self._working = False
        self._hub: Any = None
        self._timer: Any = None
        self._timer_at = math.inf

    def poke(self) -> None:
        if not self.poked:
            self.poked = True
            os.write(self._writer, b".")

    def stop(self) -> None:
        """Returns once no run is under way, or after a few seconds."""
        self._stopped = True
        self.poke()
        deadline = time.monotonic() + STOP_SECONDS
        while self._working and time.monotonic() < deadline:
            time.sleep(0.005)

    def close(self) -> None:
        # It stays poked, so that nothing writes to the pipe again.
        self._stopped = self.poked = True
        os.close(self._reader)
        os.close(self._writer)

    def step(self) -> float | None:
        """Runs ``work`` once."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._reader, 4096)
        self.poked, self._working = False, True
        try:
            return None if self._stopped else self._work()
        finally:
            self._working = False

    def _run(self) -> float | None:
        try:
            pause = self.step()
        except OperationalError as error:
            if not self._failing:
                logger.warning("%s waits: %s", self.name, error)
            self._failing = True
            return RETRY_SECONDS
        except Exception:
            logger.exception("%s failed, and tries again.", self.name)
            return RETRY_SECONDS
        self._failing = False
        return pause

    def _loop(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._reader, selectors.EVENT_READ)
            while not self._stopped:
                pause = self._run()
                selector.select(None if pause is None else min(pause, 3600))

    def start_thread(self, *, native: bool = False) -> None:
        if native:
            start_native_thread(self._loop, self.name)
        else:
            threading.Thread(target=self._loop, name=self.name, daemon=True).start()

    def attach(self, hub: Any) -> None:
        """Runs on the worker's event loop instead. A pipe wakes it, because ``call_soon`` may not."""
        self._hub, self._timer_at = hub, math.inf
        hub.add_reader(self._reader, self.run_on_hub)
        self.poke()

    def run_on_hub(self) -> None:
        pause = self._run()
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
