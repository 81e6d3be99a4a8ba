"""The base classes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic

from ..app.event_loop import off_loop
from ..app.extension import extension_of
from ..compat import schemas
from ..model.errors import Interruption, InvalidTask
from ..model.keys import Debounce, Ordered, Unique
from ..model.limits import MOST_COST, Limit, RateLimit, checked_cost
from ..model.plans import Plan
from ..model.tenants import (
    INHERITED,
    TENANT,
    Tenant,
    ambient_tenant,
    carried_tenant,
    inherited_tenant,
    tenant_id,
)
from ..model.text import whole_number
from . import coroutines
from .abort import REVOKED, AbortSignal
from .attempt import current_attempt
from .calling import CalledInAttempt, Task, attempt_of, handing_over, local_attempt, wrap_call
from .checkpoints import Checkpoint
from .costs import Costs
from .declarations import STRATEGY, make_plan
from .on_commit import send_on_commit

if TYPE_CHECKING:
    from celery.canvas import Signature
    from celery.result import AsyncResult
    from typing_extensions import ParamSpec, TypeVar

    P = ParamSpec("P", default=...)
    R = TypeVar("R", default=Any)
else:
    from typing import ParamSpec, TypeVar

    P, R = ParamSpec("P"), TypeVar("R")

#: The header that carries the ``max_retries`` of one call.
MAX_RETRIES = "tenancy_max_retries"
#: The header that carries the exchange and routing key of a send that did not just name its queue.
ADDRESS = "tenancy_address"


def _adapt(cls: Any) -> None:
    wrap_call(cls)
    coroutines.adapt(cls)
    for name in ("delay_on_commit", "apply_async_on_commit"):
        # Celery's base class for Django may come first among the bases, and knows nothing of tenants or guards.
        if getattr(cls, name).__module__ == "celery.contrib.django.task":
            setattr(cls, name, getattr(AbortableTask, name))


class AbortableTask(CalledInAttempt, Generic[P, R]):
    """A task that runs at least once, hears revoke and shutdown, and can resume from a checkpoint."""

    Strategy = STRATEGY

    #: How often the task is started in all, if its process or worker keeps dying.
    max_deliveries: int = 3
    #: The task checkpoints, and may be asked to step aside for a tenant that is under its share.
    preemptible: bool = False
    #: Whether a final failure keeps the task's arguments and the error's text, so that it can be replayed.
    keep_failed: bool = True

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
        def delay(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncResult[R]: ...
        def si(self, /, *args: P.args, **kwargs: P.kwargs) -> Signature[R]: ...

    else:
        __class_getitem__ = classmethod(GenericAlias)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _adapt(cls)

    @classmethod
    def on_bound(cls, app: Any) -> None:
        super().on_bound(app)
        extension_of(app).has_tasks = True
        if cls.run is not Task.run:
            # Again, since task_annotations may have replaced a method.
            _adapt(cls)
            schemas.add_base(cls)
            make_plan(cls, cls.name or cls.__name__)

    def start_strategy(self, app: Any, consumer: Any, **options: Any) -> Any:
        coroutines.prepare_worker(self._tenancy, consumer.pool)
        return super().start_strategy(app, consumer, **options)

    @cached_property
    def _tenancy(self) -> Plan:
        """The one attribute that the package adds for itself, so that none clashes with a user's."""
        return make_plan(type(self), self.name)

    @property
    def abort_signal(self) -> AbortSignal:
        """Fires when this run is revoked or preempted, its worker shuts down, or its lease is lost."""
        attempt = current_attempt.get()
        return attempt.signal if attempt else AbortSignal()

    def is_aborted(self, **_: object) -> bool:
        """True only after a revoke, so that returning early on it never turns a deploy into a success."""
        return self.abort_signal.reason == REVOKED

    def checkpoint(self, value: object) -> None:
        """Saves ``value`` for the task's next attempt, then raises ``Aborted`` if the signal has fired."""
        _checkpoint(self).save(value)
        self.abort_signal.raise_if_aborted()

    async def acheckpoint(self, value: object) -> None:
        """``checkpoint``, without blocking the loop."""
        _checkpoint(self)
        await off_loop(partial(self.checkpoint, value))

    @property
    def last_checkpoint(self) -> Any:
        """What this task, or an earlier attempt of it, last passed to ``checkpoint``. None if nothing."""
        return _checkpoint(self).last()

    @property
    def retry_after_count(self) -> int:
        """How often this task has raised ``RetryAfter``."""
        grant = attempt_of(self).grant
        return grant.postponed if grant else 0

    async def adelay(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncResult[R]:
        """``delay``, without blocking the loop."""
        return await coroutines.send_off_loop(lambda: self.delay(*args, **kwargs))

    async def aapply_async(self, *args: Any, **options: Any) -> AsyncResult[R]:
        """``apply_async``, without blocking the loop."""
        return await coroutines.send_off_loop(partial(self.apply_async, *args, **options))  # type: ignore[no-any-return]

    def apply(self, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any) -> Any:
        headers = dict(options.get("headers") or {})
        named = options.get(TENANT, None if options.get("retries") else headers.get(TENANT))
        inherited = options.get(INHERITED, carried_tenant(headers) or inherited_tenant())
        if schemas.is_in_use():
            inherited = schemas.schema_tenant(schemas.with_schema(headers), inherited)
        if options.get("max_retries") is not None:
            options["headers"] = {**headers, MAX_RETRIES: whole_number("max_retries", options["max_retries"], least=0)}
        outer = current_attempt.get()
        named = None if named is None else tenant_id(named)
        with local_attempt(self, args or (), kwargs or {}, named, inherited or None) as attempt:
            # What a real send would refuse must not pass in a test.
            self._tenancy.groups(args or (), kwargs or {}, ambient_tenant.get() or None)
            self._tenancy.costs(args or (), kwargs or {})
            self._tenancy.key(args or (), kwargs or {}, "", may_merge=False)
            if outer and outer.task is self and options.get("retries"):
                attempt.checkpoint = outer.checkpoint and Checkpoint(self, None, attempt.signal, outer.checkpoint)
            return super().apply(args, kwargs, *rest, **options)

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
        if isinstance(exc, Interruption) or (isinstance(exc, Exception) and exc is attempt_of(self).hard_limit):
            # From `except Exception as exc: self.retry(exc=exc)`. Waiting never spends a retry.
            raise exc
        attempt_of(self).called_retry = True
        headers = self.request.headers or {}
        max_retries = headers.get(MAX_RETRIES, max_retries)
        if "headers" in options:
            # These would replace the request's, and the retry would lose its tenant.
            ours = {name: value for name, value in headers.items() if name in (TENANT, INHERITED, MAX_RETRIES)}
            options["headers"] = {**ours, **(options["headers"] or {})}
        with handing_over(self, "retried"):
            return super().retry(args, kwargs, exc, throw, eta, countdown, max_retries, **options)

    def signature_from_request(
        self, request: Any = None, args: Any = None, kwargs: Any = None, queue: Any = None, **options: Any
    ) -> Any:
        """Sent by its key again, a retry would reach every queue that the key does, and so run in each."""
        grant, came = attempt_of(self).grant, self.request.delivery_info or {}
        is_routed_anew = queue or options.keys() & {"exchange", "routing_key"}
        if is_routed_anew or not (grant and came.get("exchange")) or request not in (None, self.request):
            return super().signature_from_request(request, args, kwargs, queue, **options)
        signature = super().signature_from_request(request, args, kwargs, grant.queue, **options)
        headers = {**(signature.options.get("headers") or {}), ADDRESS: [came["exchange"], came["routing_key"]]}
        # These two are given, or the task's route would fill them in.
        return signature.set(exchange="", routing_key="", headers=headers)

    def on_replace(self, sig: Any) -> Any:
        with handing_over(self, "replaced"):
            return super().on_replace(sig)

    # Celery keeps this on the task, where one call's limit would leak into the calls that follow.
    @property
    def override_max_retries(self) -> int:
        limit = attempt_of(self).max_retries
        if limit is None:
            raise AttributeError("override_max_retries")
        return limit

    @override_max_retries.setter
    def override_max_retries(self, limit: int) -> None:
        attempt_of(self).max_retries = limit

    @override_max_retries.deleter
    def override_max_retries(self) -> None:
        attempt_of(self).max_retries = None

    def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """``delay``, once Django's transaction commits."""
        self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(self, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any) -> None:
        """``apply_async``, once Django's transaction commits. The tenant is named now, and the guards refuse now."""
        send_on_commit(self, args, kwargs, rest, options)


class RateLimitedTask(AbortableTask[P, R]):
    """Adds ``limits``. Over a limit the task waits: it is never dropped, and spends no retry."""

    #: The ``RateLimit`` and ``ConcurrencyLimit`` objects that each start must pass.
    limits: Sequence[Limit] = ()

    def report_cost(self, limit: RateLimit | str, cost: float) -> None:
        """Replaces what ``limit`` charged this run by its true cost."""
        use = self._tenancy.use_of(limit, "reported a cost")
        if not isinstance(use.limit, RateLimit):
            raise InvalidTask(f"{self.name} reported a cost for {use.name!r}, but only a RateLimit has costs.")
        cost = checked_cost(f"{self.name}: report_cost for {use.name!r}", cost, most=MOST_COST)
        attempt = attempt_of(self)
        if attempt.grant:
            attempt.costs = attempt.costs or Costs(extension_of(self.app).store, attempt.grant)
            attempt.costs.report(use.name, cost)

    async def areport_cost(self, limit: RateLimit | str, cost: float) -> None:
        """``report_cost``, without blocking the loop."""
        await off_loop(partial(self.report_cost, limit, cost))


class TenantTask(RateLimitedTask[P, R]):
    """Adds tenants, tiers and fair scheduling."""

    #: The name of the argument that holds the tenant's id, or a function of the task's arguments.
    tenant_key: str | Callable[..., Any] | None = None
    #: A task can have one of these three.
    unique: Unique | None = None
    debounce: Debounce | None = None
    ordered: Ordered | None = None

    @property
    def tenant(self) -> Tenant | None:
        """The tenant that this run belongs to, with its ``tier``."""
        attempt = current_attempt.get()
        return attempt.tenant if attempt else None


def own_tasks(app: Any) -> dict[str, AbortableTask]:
    return {name: task for name, task in app.tasks.items() if isinstance(task, AbortableTask)}


def _checkpoint(task: AbortableTask) -> Checkpoint:
    attempt = attempt_of(task)
    attempt.checkpoint = attempt.checkpoint or Checkpoint(attempt.task, attempt.grant, attempt.signal)
    return attempt.checkpoint
