"""The abort signal that a running task reads."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from ..app.event_loop import Run
from ..model.errors import Aborted
from ..model.text import Duration, seconds

logger = logging.getLogger(__name__)

T = TypeVar("T")

REVOKED, SHUTDOWN, LEASE_LOST, PREEMPTED = "revoked", "shutdown", "lease-lost", "preempted"
#: Fires the signal as a revoke, and stops the task's coroutine too.
TERMINATED = "terminated"
# A later reason replaces an earlier one only if it is more final.
_FINALITY = {None: 0, PREEMPTED: 1, SHUTDOWN: 2, LEASE_LOST: 3, REVOKED: 4, TERMINATED: 5}


class AbortSignal:
    """Fires once, and never clears. Reading ``aborted`` and ``reason`` does no I/O."""

    terminated = False
    #: Set while the task's coroutine runs.
    on_terminate: Callable[[], object] | None = None

    def __init__(self) -> None:
        self.aborted = False
        self.reason: str | None = None
        self._waiters: list[threading.Event] = []
        self._callbacks: list[Callable[[], object]] = []

    def raise_if_aborted(self) -> None:
        """Raises ``Aborted`` if the signal has fired."""
        if self.reason:
            raise Aborted(self.reason)

    def wait(self, timeout: Duration | None = None) -> bool:
        """Sleeps until the signal fires or the time is up, and returns whether it fired."""
        event = threading.Event()
        self._waiters.append(event)
        try:
            if not self.aborted:
                overdue = isinstance(timeout, (int, float)) and timeout < 0
                event.wait(0 if overdue else None if timeout is None else seconds("timeout", timeout))
        finally:
            self._waiters.remove(event)
        return self.aborted

    def add_callback(self, callback: Callable[[], object]) -> None:
        """Calls ``callback()`` once when the signal fires, from another thread; at once if it has fired."""
        self._callbacks.append(callback)
        if self.aborted:
            self._run_callbacks()

    def remove_callback(self, callback: Callable[[], object]) -> None:
        """Takes back a callback that has not been called yet."""
        with contextlib.suppress(ValueError):
            self._callbacks.remove(callback)

    @contextlib.asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        """The block is cancelled when the signal fires, and then raises ``Aborted``."""
        self.raise_if_aborted()
        loop = asyncio.get_running_loop()
        task: Any = asyncio.current_task()
        inside, cancelled = True, False
        # Python 3.11 counts cancellations, so that one from elsewhere is not taken for ours.
        earlier = task.cancelling() if hasattr(task, "uncancel") else None

        def cancel() -> None:
            nonlocal cancelled
            cancelled = inside and task.cancel()

        def on_abort() -> None:
            with contextlib.suppress(RuntimeError):  # the caller's own loop has just closed
                loop.call_soon_threadsafe(cancel)

        self.add_callback(on_abort)
        try:
            try:
                yield
            finally:
                inside = False
                self.remove_callback(on_abort)
                is_ours = cancelled and (earlier is None or task.uncancel() <= earlier)
        except asyncio.CancelledError:
            if not is_ours:
                raise
        if is_ours:
            raise Aborted(self.reason or REVOKED)

    def run(self, awaitable: Awaitable[T]) -> T:
        """Runs a coroutine on the process's loop. If the signal fires first, it is cancelled and raises ``Aborted``."""
        run = Run(awaitable)

        def cancel() -> None:
            run.cancel(Aborted(self.reason or REVOKED))

        self.add_callback(cancel)
        try:
            return run.finish()
        finally:
            self.remove_callback(cancel)

    def fire(self, reason: str) -> None:
        """Workers call this. A test may too."""
        if _FINALITY[reason] > _FINALITY[self.reason]:
            self.reason = REVOKED if reason == TERMINATED else reason
        self.aborted = True
        if reason == TERMINATED:
            self.terminated = True
            if stop := self.on_terminate:
                stop()
        for event in list(self._waiters):
            event.set()
        if self._callbacks:
            # A slow callback must not hold up the signals of other tasks.
            threading.Thread(target=self._run_callbacks, name="tenancy-abort-callbacks", daemon=True).start()

    def close(self) -> None:
        """The task has ended: whatever its callbacks would reach may belong to another task by now."""
        if self.aborted:
            self._run_callbacks()
        self._callbacks.clear()

    def _run_callbacks(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback()
            except Exception:
                logger.exception("An abort callback failed.")


class OpenSignals:
    """Fires the signals of this process's attempts. An abort names an attempt, so it cannot hit the next one."""

    #: Stands for every attempt of the worker, present and future.
    EVERY = "*"
    REMEMBERED = 10_000

    def __init__(self) -> None:
        self.signals: dict[str, AbortSignal] = {}
        # An abort can overtake the attempt that it is for.
        self._early: OrderedDict[str, str] = OrderedDict()

    def open(self, worker: str, ticket: str) -> AbortSignal:
        signal = self.signals[f"{worker}/{ticket}"] = AbortSignal()
        if self._early:
            for reason in filter(None, (self._early.get(f"{worker}/{each}") for each in (self.EVERY, ticket))):
                signal.fire(reason)
        return signal

    def close(self, worker: str, ticket: str) -> None:
        self.signals.pop(f"{worker}/{ticket}").close()

    def fire(self, addressee: str, reason: str) -> None:
        self._early[addressee] = max(reason, self._early.get(addressee, reason), key=_FINALITY.__getitem__)
        if len(self._early) > self.REMEMBERED:
            self._early.popitem(last=False)
        everyone = addressee.endswith(self.EVERY)
        for name in (
            [name for name in list(self.signals) if name.startswith(addressee[:-1])] if everyone else [addressee]
        ):
            signal = self.signals.get(name)
            if signal:
                signal.fire(reason)


open_signals = OpenSignals()
