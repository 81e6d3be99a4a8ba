"""The base classes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakSet

import celery
from celery.exceptions import TaskPredicate
from kombu.utils.imports import symbol_by_name

from ..rules.errors import ConfigurationError, Interruption
from ..rules.limits import Limit, RetryAfter
from ..rules.plans import Plan
from ..rules.rates import Rate, parse_celery_rate
from ..rules.settings import QueueRules
from ..rules.tenants import Tenant, tenant_id
from ..rules.text import whole_number
from .abort import REVOKED, AbortSignal
from .attempts import Attempt
from .context import INHERITED, TENANT, ambient_tenant, carried_tenant, current_attempt, inherited_tenant
from .outages import make_insistent
from .runtime import Runtime, runtime_of

if TYPE_CHECKING:
    Task: Any = celery.Task
else:
    Task = celery.Task

#: The header that carries the ``max_retries`` of one call.
MAX_RETRIES = "tenancy_max_retries"


def _inside_attempt(call: Callable[..., Any]) -> Callable[..., Any]:
    """Goes around a task's outermost ``__call__``, since one like Flask's never calls ours."""

    @wraps(call)
    def outermost(task: AbortableTask, /, *args: Any, **kwargs: Any) -> Any:
        if type(task).__call__ is outermost:
            return task.call_in_attempt(call, args, kwargs)
        return call(task, *args, **kwargs)

    _wrapped_calls.add(outermost)
    return outermost


_wrapped_calls: WeakSet[Callable[..., Any]] = WeakSet()


class AbortableTask(Task):  # type: ignore[misc]
    """A task that runs at least once, hears revoke and shutdown, and can resume from a checkpoint."""

    Strategy = "celery_tenancy.integration.worker.step:strategy"

    #: How often the task is started in all, if its process or worker keeps dying.
    max_deliveries: int = 3

    belongs_to_tenant: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__call__ not in _wrapped_calls:
            cls.__call__ = _inside_attempt(cls.__call__)  # type: ignore[method-assign]

    @classmethod
    def on_bound(cls, app: Any) -> None:
        super().on_bound(app)
        runtime_of(app).has_tasks = True
        if cls.run is not Task.run:
            cls.make_plan(cls.name or cls.__name__)

    @classmethod
    def make_plan(cls, name: str) -> Plan:
        """Checks the task's declaration."""
        signature = inspect.signature(cls.run)
        if not isinstance(inspect.getattr_static(cls, "run"), (staticmethod, classmethod)):
            signature = inspect.signature(partial(cls.run, None))
        for option, base in (("tenant_key", TenantTask), ("limits", RateLimitedTask)):
            if getattr(cls, option, None) and not issubclass(cls, base):
                raise ConfigurationError(f"{name}: {option} needs base={base.__name__}.")
        cls.max_deliveries = whole_number(f"{name}: max_deliveries", cls.max_deliveries)
        parse_celery_rate(f"{name}: rate_limit", cls.rate_limit)
        return Plan(name, signature, getattr(cls, "tenant_key", None), getattr(cls, "limits", None))

    @cached_property
    def plan(self) -> Plan:
        return self.make_plan(self.name)

    @cached_property
    def tenancy(self) -> Runtime:
        return runtime_of(self.app)

    @property
    def declared_rate(self) -> Rate | None:
        return parse_celery_rate(f"{self.name}: rate_limit", self.rate_limit)

    @property
    def abort_signal(self) -> AbortSignal:
        attempt = current_attempt.get()
        return attempt.signal if attempt else AbortSignal()

    def is_aborted(self, **_: object) -> bool:
        """True only after a revoke, so that returning early on it never turns a deploy into a success."""
        return self.abort_signal.reason == REVOKED

    def checkpoint(self, value: object) -> None:
        """Saves ``value`` for the task's next attempt, then raises ``Aborted`` if the signal has fired."""
        attempt = self._attempt()
        attempt.save_checkpoint(value)
        attempt.signal.raise_if_aborted()

    @property
    def last_checkpoint(self) -> Any:
        return self._attempt().last_checkpoint()

    def _attempt(self) -> Attempt:
        attempt = current_attempt.get() or Attempt(AbortSignal(), None)
        attempt.task = attempt.task or self
        return attempt

    @_inside_attempt
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)

    def call_in_attempt(self, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        attempt = current_attempt.get()
        if attempt is None or attempt.entered or self.request.called_directly:
            with self._local_attempt(args, kwargs, None, inherited_tenant()):
                return call(self, *args, **kwargs)
        attempt.task, attempt.entered = self, True
        try:
            attempt.signal.raise_if_aborted()
            return call(self, *args, **kwargs)
        except RetryAfter as wait:
            wait.limit = wait.limit and self.plan.name_of(wait.limit)
            raise
        except TaskPredicate:
            raise
        except Exception as error:
            self._retry_for_queue(attempt, error)
            raise
        finally:
            if attempt.grant:
                attempt.concluding = True
                attempt.flush_checkpoint(insist=True)
                if not hasattr(self.backend, "tenancy_insists"):
                    make_insistent(self.backend)

    @contextmanager
    def _local_attempt(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], named: str | None, inherited: str | None
    ) -> Iterator[Attempt]:
        """A call or an eager run shares its caller's abort signal, and needs no Redis."""
        outer, tenant = current_attempt.get(), self.plan.tenant(args, kwargs, named, inherited)
        if tenant and self.belongs_to_tenant and not getattr(tenant, "tier", None):
            tenant = Tenant(tenant, self.tenancy.resolve_tier(tenant) or self.tenancy.settings.default_tier)
        attempt = Attempt(outer.signal if outer else AbortSignal(), tenant if isinstance(tenant, Tenant) else None)
        attempt.task, attempt.entered = self, True
        attempt_token, tenant_token = current_attempt.set(attempt), ambient_tenant.set(tenant or "")
        try:
            yield attempt
        finally:
            ambient_tenant.reset(tenant_token)
            current_attempt.reset(attempt_token)

    def apply(self, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any) -> Any:
        headers = dict(options.get("headers") or {})
        named = options.get(TENANT, None if options.get("retries") else headers.get(TENANT))
        inherited = options.get(INHERITED, carried_tenant(headers) or inherited_tenant())
        if "max_retries" in options:
            options["headers"] = {**headers, MAX_RETRIES: options["max_retries"]}
        outer = current_attempt.get()
        named = None if named is None else tenant_id(named)
        with self._local_attempt(args or (), kwargs or {}, named, inherited or None) as attempt:
            attempt.entered = False
            if outer and outer.task is self and options.get("retries"):
                attempt.resume_from(outer)
            return super().apply(args, kwargs, *rest, **options)

    def _retry_for_queue(self, attempt: Attempt, error: Exception) -> None:
        rules: QueueRules | None = self.tenancy.settings.queues.get(attempt.grant.queue) if attempt.grant else None
        if rules is None or (rules.max_retries is None and rules.retry_delay is None) or attempt.called_retry:
            return
        declared = {name for base in type(self).__mro__ if base is not Task for name in vars(base)}
        if not declared & {"max_retries", "default_retry_delay", "autoretry_for", "retry_kwargs"}:
            self.retry(exc=error, countdown=rules.retry_delay, max_retries=rules.max_retries)

    @contextmanager
    def _handing_over(self, how: str) -> Iterator[None]:
        attempt = self._attempt()
        attempt.flush_checkpoint(insist=True)
        attempt.concluding, attempt.handing_over = attempt.grant is not None, how
        try:
            yield
        finally:
            attempt.concluding, attempt.handing_over = False, None

    def retry(
        self,
        args: Any = None,
        kwargs: Any = None,
        exc: Any = None,
        throw: bool = True,
        eta: Any = None,
        countdown: Any = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Any:
        if isinstance(exc, Interruption):
            # From `except Exception as exc: self.retry(exc=exc)`. Waiting never spends a retry.
            raise exc
        self._attempt().called_retry = True
        headers = self.request.headers or {}
        max_retries = headers.get(MAX_RETRIES, max_retries)
        if "headers" in options:
            # These would replace the request's, and the retry would lose its tenant.
            ours = {name: value for name, value in headers.items() if name in (TENANT, INHERITED, MAX_RETRIES)}
            options["headers"] = {**ours, **(options["headers"] or {})}
        with self._handing_over("retried"):
            return super().retry(args, kwargs, exc, throw, eta, countdown, max_retries, **options)

    def on_replace(self, sig: Any) -> Any:
        with self._handing_over("replaced"):
            return super().on_replace(sig)

    # Celery keeps this on the task, where one call's limit would leak into the calls that follow.
    @property
    def override_max_retries(self) -> int:
        limit = self._attempt().max_retries
        if limit is None:
            raise AttributeError("override_max_retries")
        return limit

    @override_max_retries.setter
    def override_max_retries(self, limit: int) -> None:
        self._attempt().max_retries = limit

    @override_max_retries.deleter
    def override_max_retries(self) -> None:
        self._attempt().max_retries = None

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """``delay``, once Django's transaction commits."""
        self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(self, *args: Any, **options: Any) -> None:
        """``apply_async``, once Django's transaction commits. The tenant is the one in force now."""
        options.setdefault(INHERITED, inherited_tenant() or "")
        symbol_by_name("django.db.transaction:on_commit")(partial(self.apply_async, *args, **options))


class RateLimitedTask(AbortableTask):
    """Adds ``limits``. Over a limit the task waits: it is never dropped, and spends no retry."""

    limits: Sequence[Limit] = ()


class TenantTask(RateLimitedTask):
    """Adds tenants, tiers and fair scheduling."""

    #: The name of the argument that holds the tenant's id, or a function of the task's arguments.
    tenant_key: str | Callable[..., Any] | None = None

    belongs_to_tenant = True

    @property
    def tenant(self) -> Tenant | None:
        attempt = current_attempt.get()
        return attempt.tenant if attempt else None
