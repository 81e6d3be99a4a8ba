"""The process's lasting event loop, and crossing between it and threads."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, Generic, TypeVar

from celery.exceptions import SoftTimeLimitExceeded

from ..compat import django_threads
from ..compat.greenlets import keep_to_this_greenlet
from ..compat.task_stacks import Stacks

logger = logging.getLogger(__name__)

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop

#: How long a coroutine that is being killed may take to clean up.
GRACE_SECONDS = 1
HELPER_THREADS = 32

#: The loops that cannot turn until this code returns.
_blocked: ContextVar[tuple[Loop, ...]] = ContextVar("blocked_loops", default=())
#: The loop of the coroutine that awaits this code.
_awaiting: ContextVar[Loop | None] = ContextVar("awaiting_loop", default=None)


def running_loop() -> Loop | None:
    return asyncio._get_running_loop()


def context_for_waiting() -> Context:
    """The context for what this thread is about to wait for."""
    context, loop = copy_context(), running_loop()
    if loop:
        context.run(_blocked.set, (*_blocked.get(), loop))
    return context


def _turn(loop: Loop) -> None:
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        keep_to_this_greenlet(loop)
    while True:
        # asyncio lets these out of the loop, besides handing them to whoever awaits the coroutine that raised them.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


class _Threads:
    """What one process has started. A forked child starts its own."""

    def __init__(self) -> None:
        self._loops: list[Loop] = []
        self._lock = threading.Lock()
        self.helpers = futures.ThreadPoolExecutor(HELPER_THREADS, "tenancy-helper")

    def loop(self, blocked: tuple[Loop, ...]) -> Loop:
        """There is a second one only if a coroutine on the first makes a blocking call that needs a loop."""
        with self._lock:
            for loop in self._loops:
                if loop not in blocked:
                    return loop
            self._loops.append(loop := asyncio.new_event_loop())
            threading.Thread(target=Context().run, args=(_turn, loop), name="tenancy-asyncio", daemon=True).start()
            return loop


# By pid. A child keeps its parent's, since closing that loop would empty the selector that the two share.
_by_process: dict[int, _Threads] = {}


def _threads() -> _Threads:
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), _Threads())


def awaiting_loop() -> Loop | None:
    loop = _awaiting.get()
    return None if loop in _blocked.get() else loop


class _Inbox(futures.Executor):
    """Calls for the thread that waits for a coroutine. None only wakes it."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.is_closed = False

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        if self.is_closed:
            return _threads().helpers.submit(_closing_connections, partial(function, *args, **kwargs))
        future: futures.Future[T] = futures.Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except Exception as error:
                    future.set_exception(error)

        self.calls.put(call)
        return future


def _closing_connections(call: Callable[[], T]) -> T:
    try:
        return call()
    finally:
        django_threads.close_connections()


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


class Run(Generic[T]):
    """A coroutine on a loop, as the thread that waits for it sees it.

    Meanwhile that thread runs the coroutine's Django queries, so they use its connection, transaction and schema.
    """

    def __init__(self, awaitable: Awaitable[T], loop: Loop | None = None) -> None:
        self._awaitable, self._context, self._stacks = awaitable, context_for_waiting(), Stacks()
        self._loop = loop or _threads().loop(self._context.get(_blocked, ()))
        self._inbox = _Inbox()
        self._timers: list[asyncio.TimerHandle] = []
        self._reason: BaseException | None = None
        self._killed = False
        self._soon(self._start)

    def cancel(self, reason: BaseException, after: float = 0) -> None:
        """The run raises ``reason``, unless the coroutine catches the cancellation. Any thread may call this."""
        self._soon(self._later, after, self._cancel, reason)

    def kill(self, reason: BaseException, after: float = 0) -> None:
        """The run raises ``reason``, whatever the coroutine does."""
        self._soon(self._later, after, self._kill, reason)

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it has ended."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (self._inbox.is_closed and self._inbox.calls.empty()):
            try:
                call = self._inbox.calls.get(timeout=deadline and max(deadline - time.monotonic(), 0))
            except queue.Empty:
                return False
            if call:
                call()
        return True

    def finish(self) -> T:
        """Waits for the result. Whatever interrupts this thread stops the coroutine too."""
        try:
            try:
                self.wait()
            except SoftTimeLimitExceeded as limit:
                self.cancel(limit)
                self.wait()
        except BaseException as error:
            self.kill(error)
            self.wait(2 * GRACE_SECONDS)
            raise
        return self.result()

    def result(self) -> T:
        if self._killed or self._task.cancelled():
            # asyncio's own error is no Exception, so a pool would take it for the death of its worker.
            raise self._reason or futures.CancelledError("The coroutine was cancelled.")
        return self._task.result()  # type: ignore[no-any-return]

    def _soon(self, call: Callable[..., None], *args: Any) -> None:
        self._loop.call_soon_threadsafe(call, *args, context=self._context)

    # The rest runs on the loop.

    def _start(self) -> None:
        django_threads.run_queries_on(self._inbox)
        self._stacks.enter()
        self._task: Any = self._loop.create_task(_awaited(self._awaitable))
        self._task.add_done_callback(self._end)

    def _later(self, seconds: float, call: Callable[..., None], *args: Any) -> None:
        if not self._inbox.is_closed:
            self._timers.append(self._loop.call_later(seconds, call, *args))

    def _cancel(self, reason: BaseException) -> None:
        if not self._killed:
            self._reason = reason
            self._task.cancel()

    def _kill(self, reason: BaseException) -> None:
        if not (self._killed or self._task.done()):
            self._cancel(reason)
            self._killed = True
            self._later(GRACE_SECONDS, self._close)

    def _close(self) -> None:
        try:
            self._task.get_coro().close()
        except Exception:
            logger.exception("A coroutine that outlasted its cancellation did not close cleanly.")
        self._task.cancel()

    def _end(self, task: asyncio.Task[T]) -> None:
        if self._killed and not task.cancelled():
            task.exception()  # or asyncio would log that nobody read it
        for timer in self._timers:
            timer.cancel()
        self._stacks.leave()
        self._inbox.is_closed = True
        self._inbox.calls.put(None)


async def off_loop(call: Callable[[], T]) -> T:
    """Makes a blocking call on another thread, which sees this coroutine's task and tenant."""
    loop, context, stacks = asyncio.get_running_loop(), copy_context(), Stacks()

    def in_context() -> T:
        _awaiting.set(loop)
        stacks.enter()
        try:
            return call()
        finally:
            stacks.leave()

    if django_threads.is_in_use():
        return await django_threads.on_orm_thread(lambda: context.run(in_context))
    return await loop.run_in_executor(_threads().helpers, context.run, in_context)
