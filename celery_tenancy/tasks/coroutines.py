"""Running ``async def`` tasks. The pool's thread waits while the coroutine runs on the process's loop."""

from __future__ import annotations

import asyncio
import builtins
import gc
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar, copy_context
from copy import copy
from functools import partial, wraps
from typing import Any, TypeVar

from billiard.process import current_process
from celery.exceptions import SoftTimeLimitExceeded, TaskPredicate, TimeLimitExceeded

from ..app.event_loop import Run, off_loop, running_loop
from ..compat.pydantic_tasks import result_dumper
from ..compat.task_stacks import Stacks
from ..model.errors import Aborted
from ..model.plans import Plan
from .abort import REVOKED
from .attempt import Attempt, current_attempt
from .declarations import is_async

T = TypeVar("T")

HOOKS = ("before_start", "on_success", "on_retry", "on_failure", "after_return")
#: About as many as the garbage collector tracks for a task that is running.
OBJECTS_A_TASK = 60

#: The attempt whose coroutine this code is part of.
_inside: ContextVar[Attempt | None] = ContextVar("inside_coroutine_of", default=None)
_GROUPS = getattr(builtins, "BaseExceptionGroup", ())


def adapt(cls: type) -> None:
    """Celery, ``autoretry_for`` and other libraries call these methods, and take what they return for the result."""
    for name in ("run", *HOOKS):
        method = inspect.getattr_static(cls, name)
        function = getattr(method, "__func__", method)
        if is_async(function) and getattr(function, "tenancy_adapter", None) is not function:
            adapter = _adapter(function, is_body=name == "run")
            setattr(cls, name, adapter if method is function else type(method)(adapter))


def prepare_worker(plan: Plan, pool: Any) -> None:
    plan.pool_limits = pool.options.get("timeout"), pool.options.get("soft_timeout")
    if plan.is_async and 0 < gc.get_threshold()[0] < (young := OBJECTS_A_TASK * min(pool.limit or 1, 1000)):
        # Tasks that wait outlive the collector's young generation, which then spends a quarter of the CPU on them.
        gc.set_threshold(young)


def _adapter(function: Callable[..., Any], *, is_body: bool) -> Callable[..., Any]:
    dump = result_dumper(function)

    @wraps(function)
    def adapter(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return complete(result, is_body=is_body, dump=dump) if inspect.isawaitable(result) else result

    vars(adapter)["tenancy_adapter"] = adapter
    return adapter


def complete(awaitable: Awaitable[Any], *, is_body: bool = True, dump: Callable[[Any], Any] | None = None) -> Any:
    """The result; or, for a coroutine that called the task as a function, something to await."""
    attempt = current_attempt.get()
    body = _body(awaitable, attempt, dump)
    if running_loop() and (attempt is None or attempt.is_call or _inside.get() is attempt):
        return _in_this_context(body)
    run = Run(body)
    if attempt is None or attempt.grant is None or not is_body:
        return run.finish()
    _set_time_limits(run, attempt)
    signal = attempt.signal
    signal.on_terminate = terminate = partial(run.kill, Aborted(REVOKED))
    try:
        if signal.terminated:
            terminate()
        return run.finish()
    finally:
        signal.on_terminate = None


async def _body(awaitable: Awaitable[Any], attempt: Attempt | None, dump: Callable[[Any], Any] | None) -> Any:
    _inside.set(attempt)
    try:
        result = await awaitable
    except _GROUPS as group:
        # A TaskGroup wraps what its tasks raise, and Celery would take a wrapped retry for a failure.
        errors = list(_leaves(group))
        if all(isinstance(error, TaskPredicate) for error in errors):
            raise errors[0] from None
        raise
    return dump(result) if dump else result


def _leaves(error: Any) -> Iterator[BaseException]:
    if isinstance(error, _GROUPS):
        for each in getattr(error, "exceptions", ()):
            yield from _leaves(each)
    else:
        yield error


def _in_this_context(body: Awaitable[T]) -> Awaitable[T]:
    """By the time that it is awaited, the call has returned and left its attempt, tenant and request."""
    context, stacks = copy_context(), Stacks()

    async def call() -> T:
        context.run(stacks.enter)
        try:
            return await context.run(asyncio.ensure_future, body)
        finally:
            stacks.leave()

    return call()


def _set_time_limits(run: Run[Any], attempt: Attempt) -> None:
    task = attempt.task
    if hasattr(current_process(), "index"):
        return  # The prefork pool keeps the time, and interrupts the thread that waits.
    levels = (
        task.request.timelimit or (None, None),
        (task.time_limit, task.soft_time_limit),
        task._tenancy.pool_limits,
    )
    hard, soft = (next(filter(None, limits), None) for limits in zip(*levels, strict=True))
    if soft:
        run.cancel(SoftTimeLimitExceeded(soft), after=soft)
    if hard:
        attempt.hard_limit = error = TimeLimitExceeded(hard)
        run.kill(error, after=hard)


async def send_off_loop(send: Callable[[], T]) -> T:
    # With its own copy, a send is not taken for the retry that the coroutine may be sending at that moment.
    attempt = copy(current_attempt.get())

    def call() -> T:
        current_attempt.set(attempt)
        return send()

    return await off_loop(call)
