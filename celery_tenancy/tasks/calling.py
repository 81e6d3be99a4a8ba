"""Running a call of a task inside an attempt: the worker's, or else a local one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from types import CoroutineType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import celery
from celery.exceptions import TaskPredicate

from ..app.event_loop import running_loop
from ..app.extension import extension_of
from ..model.limits import RetryAfter
from ..model.plans import Plan
from ..model.tenants import LocalTenant, Tenant, ambient_tenant, inherited_tenant
from . import coroutines
from .abort import AbortSignal
from .attempt import Attempt, current_attempt
from .outages import make_insistent

Task: Any = celery.Task


def _inside_attempt(call: Callable[..., Any]) -> Callable[..., Any]:
    """Goes around each ``__call__`` of a task's classes, since one like Flask's never calls ours.

    Whichever is entered first begins the attempt, so it does not matter what other libraries wrap around it.
    """

    @wraps(call)
    def entry(task: CalledInAttempt, /, *args: Any, **kwargs: Any) -> Any:
        attempt = current_attempt.get()
        if attempt is not None and attempt.entry is None and not task.request.called_directly:
            attempt.task, attempt.entry = task, entry
            return _call_in_attempt(task, attempt, call, args, kwargs)
        if attempt is not None and attempt.task is task and attempt.entry not in (None, entry):
            return call(task, *args, **kwargs)
        with local_attempt(task, args, kwargs, None, inherited_tenant()) as attempt:
            attempt.entry, attempt.is_call = entry, True
            result = call(task, *args, **kwargs)
            return coroutines.complete(result) if type(result) is CoroutineType else result

    _entries.add(entry)
    return entry


_entries: WeakSet[Callable[..., Any]] = WeakSet()


class CalledInAttempt(Task):  # type: ignore[misc]
    """What the base classes put directly above Celery's ``Task``."""

    if TYPE_CHECKING:

        @property
        def _tenancy(self) -> Plan: ...

    else:

        @_inside_attempt
        def __call__(self, /, *args, **kwargs):
            return super().__call__(*args, **kwargs)


def wrap_call(cls: Any) -> None:
    if cls.__call__ not in _entries:
        cls.__call__ = _inside_attempt(cls.__call__)


def attempt_of(task: CalledInAttempt) -> Attempt:
    attempt = current_attempt.get() or Attempt(AbortSignal(), None)
    attempt.task = attempt.task or task
    return attempt


def _call_in_attempt(
    task: CalledInAttempt, attempt: Attempt, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    try:
        attempt.signal.raise_if_aborted()
        result = call(task, *args, **kwargs)
        # A decorator or a __call__ may hide that the task is asynchronous.
        return coroutines.complete(result) if type(result) is CoroutineType else result
    except RetryAfter as wait:
        wait.limit = wait.limit and task._tenancy.use_of(wait.limit, "raised RetryAfter").name
        raise
    except TaskPredicate:
        raise
    except Exception as error:
        attempt.error = error
        _retry_for_queue(task, attempt, error)
        raise
    finally:
        if attempt.grant:
            attempt.concluding = True
            attempt.flush()
            if not hasattr(task.backend, "tenancy_insists"):
                make_insistent(task.backend)


@contextmanager
def local_attempt(
    task: CalledInAttempt, args: Sequence[Any], kwargs: Mapping[str, Any], named: str | None, inherited: str | None
) -> Iterator[Attempt]:
    """A call or an eager run shares its caller's abort signal, and needs no Redis."""
    outer, tenant = current_attempt.get(), task._tenancy.tenant(args, kwargs, named, inherited)
    if outer and outer.tenant and outer.tenant == tenant:
        tenant = outer.tenant
    elif tenant and task._tenancy.has_tenant:
        tenant = LocalTenant(tenant, extension_of(task.app).tiers.for_local_run)
        if task._tenancy.is_async and not running_loop():
            # The coroutine would have to ask on another thread, outside the caller's transaction.
            _ = tenant.tier
    attempt = Attempt(outer.signal if outer else AbortSignal(), tenant if isinstance(tenant, Tenant) else None)
    attempt.task = task
    attempt_token, tenant_token = current_attempt.set(attempt), ambient_tenant.set(tenant or "")
    try:
        yield attempt
    finally:
        ambient_tenant.reset(tenant_token)
        current_attempt.reset(attempt_token)


def _retry_for_queue(task: CalledInAttempt, attempt: Attempt, error: Exception) -> None:
    rules = extension_of(task.app).settings.queues.get(attempt.grant.queue) if attempt.grant else None
    if rules is None or (rules.max_retries is None and rules.retry_delay is None) or attempt.called_retry:
        return
    declared = {name for base in type(task).__mro__ if base is not Task for name in vars(base)}
    if not declared & {"max_retries", "default_retry_delay", "autoretry_for", "retry_kwargs"}:
        task.retry(exc=error, countdown=rules.retry_delay, max_retries=rules.max_retries)


@contextmanager
def handing_over(task: CalledInAttempt, how: str) -> Iterator[None]:
    attempt = attempt_of(task)
    attempt.flush()
    attempt.concluding, attempt.handing_over = attempt.grant is not None, how
    try:
        yield
    finally:
        attempt.concluding, attempt.handing_over = False, None
