"""The send path: a call's tenant, its route, and diverting its message."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from kombu import compression, serialization
from kombu.common import Broadcast
from kombu.utils.functional import maybe_list

from ..rules.tenants import key_text, tenant_id
from ..rules.text import whole_number
from ..store.messages import Envelope
from . import private
from .context import INHERITED, TENANT, ambient_tenant, inherited_tenant
from .filing import DEFAULT_PRIORITY, DEFERRED, JOB, PRIORITY, checked_priority, job_of, lane_of
from .outages import is_concluding
from .outbox import Parcel, current_batch, deliver
from .runtime import Runtime, runtime_of
from .tasks import MAX_RETRIES, AbortableTask

_POSITIONAL = ("countdown", "eta", "task_id", "producer", "connection", "router", "result_cls", "expires")
_NOT_PROPERTIES = frozenset(
    {"exchange", "routing_key", "serializer", "compression", "retry", "retry_policy", "declare", "headers", "timeout"}
    | {"confirm_timeout", "expiration", "redelivered", "delivery_mode", "argsrepr", "kwargsrepr"}
)


def inheriting(signature: Any, tenant: str | bool) -> Any:
    """A signature that will run under ``tenant`` unless it has one. The caller's may be reused, so it is copied."""
    options = signature.get("options") or {}
    return signature if INHERITED in options else {**signature, "options": {**options, INHERITED: tenant}}


def _assign_tenant(task: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> str | None:
    """Moves the call's tenant into its headers, and passes it on to the tasks that follow this one."""
    headers = options.get("headers") or {}
    inherited = options.pop(INHERITED, None)
    # As a stamp it has to stay in the options, and it may be a list.
    is_stamp = TENANT in (options.get("stamped_headers") or ())
    named = key_text(options.get(TENANT)) if is_stamp else options.pop(TENANT, None)
    if options.get("retries"):
        # A retry's headers are those of the attempt before it, whose arguments may have been different.
        inherited = headers.get(TENANT) or headers.get(INHERITED) or ""
    elif named is None:
        named = headers.get(TENANT)
    named = None if named is None else tenant_id(named)
    inherited = inherited or None if isinstance(inherited, str) else inherited_tenant()
    tenant = task.plan.tenant(args, kwargs, named, inherited) if isinstance(task, AbortableTask) else named or inherited
    if tenant is None:
        return None
    # Only a worker knows the tenant_key of a task that is not registered here.
    options["headers"] = {**headers, TENANT if task or named else INHERITED: str(tenant)}
    # A chain that inherited nothing says so with False, and each link then follows the one before it.
    passed_on = {"chain": inherited_tenant() or False, "link": inherited or tenant, "link_error": inherited or tenant}
    for later, heritage in passed_on.items():
        if options.get(later):
            signatures = [options[later]] if isinstance(options[later], Mapping) else maybe_list(options[later])
            options[later] = [inheriting(signature, heritage and str(heritage)) for signature in signatures]
    return tenant


def _add_reprs(args: Any, kwargs: Any, options: dict[str, Any]) -> None:
    """For a few numbers and names, Python's repr is Celery's, at a tenth of the cost."""
    if not kwargs:
        options.setdefault("kwargsrepr", "{}")
    if type(args) is tuple and len(args) < 8 and all(map(_is_simple, args)):
        options.setdefault("argsrepr", repr(args))


def _is_simple(value: object) -> bool:
    if type(value) is str:
        return len(value) < 64 and value.isprintable() and "'" not in value and "\\" not in value
    return value is None or type(value) is bool or (type(value) is int and value.bit_length() < 64)


class Diversion:
    """Stands in for Celery's router and producer during one ``send_task``.

    Everything else about the send stays Celery's: signals, events, and the result backend's set-up.
    """

    def __init__(self, runtime: Runtime, task: AbortableTask | None, tenant: str | None, options: dict[str, Any]):
        self._runtime, self._task, self._tenant = runtime, task, tenant
        self._router = options.get("router") or runtime.app.amqp.router
        self._producer = options.pop("producer", None) or options.pop("publisher", None)
        if options.get("connection"):
            self._producer = runtime.app.amqp.Producer(options.pop("connection"), auto_declare=False)
        self._acquired: contextlib.ExitStack | None = None
        self._queue: Any = None
        self._routable = False
        self.connection = runtime.broker

    def route(self, options: dict[str, Any], name: str, *call: Any) -> Any:
        unrouted = not options.get("queue")
        if unrouted and not self._router.routes:
            route = {key: value for key, value in options.items() if value is not None}
            route["queue"] = self._router.queues[self._runtime.default_queue]
        else:
            route = self._router.route(options, name, *call)
        queue = route.get("queue")
        key = route.get("routing_key")
        if (
            queue is None
            or isinstance(queue, Broadcast)
            or (route.get("exchange") and key and key != queue.routing_key)
        ):
            # Only the broker knows where this goes. Whichever worker gets it adopts it.
            return route
        self._queue = queue
        if self._task and unrouted and queue.name == self._runtime.default_queue:
            named = self._router.routes and self._router.lookup_route(name, *call[:2], options, *call[2:])
            self._routable = not (named and (isinstance(named, str) or named.get("queue")))
        return route

    @property
    def channel(self) -> Any:
        """The ``rpc://`` backend declares its reply queue on this."""
        if self._producer is None:
            self._acquired = contextlib.ExitStack()
            self._producer = self._acquired.enter_context(self._runtime.app.producer_or_acquire())
        return self._producer.channel

    def revive(self, _connection: Any) -> None:
        """Celery calls this between tries. Each try takes a producer afresh."""

    def release(self) -> None:
        if self._acquired:
            self._acquired.close()

    def publish(self, body: Any, **options: Any) -> None:
        is_task = self._task and self._queue and "task" in (options.get("headers") or ())
        parcel = self._parcel(self._task, body, options) if self._task and is_task else Parcel(None, body, options)
        batch = current_batch.get()
        if batch:
            batch.add(self._runtime, parcel)
        else:
            deliver(self._runtime, [parcel], self._producer)

    def _parcel(self, task: AbortableTask, body: Any, options: dict[str, Any]) -> Parcel:
        runtime, headers = self._runtime, options["headers"]
        priority = DEFAULT_PRIORITY if runtime.in_broker else checked_priority(options.get("priority"))
        queue = runtime.settings.base_queue(self._queue.name) if runtime.in_broker else self._queue.name
        lane, costs = lane_of(
            task, body[0], body[1], self._tenant, queue=queue, routable=self._routable, priority=priority
        )
        job = job_of(task, headers, lane, costs)
        policy = options["retry_policy"] if options["retry"] else None
        if runtime.in_broker:
            return Parcel(job, body, options, policy)

        data: bytes | str
        content_type, encoding, data = serialization.dumps(body, options["serializer"])
        if options["compression"]:
            data, headers["compression"] = compression.compress(data, options["compression"])
        properties = {key: value for key, value in options.items() if value is not None and key not in _NOT_PROPERTIES}
        job.message = Envelope(headers, properties, content_type, encoding, data).pack()
        return Parcel(job, retry_policy=policy)


def send_task(
    original: Callable[..., Any], app: Any, name: str, args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    runtime = runtime_of(app)
    if not app.finalized and app.autofinalize and runtime.in_use:
        app.finalize()
    if not (runtime.in_use or ambient_tenant.get() or options.get(INHERITED) or key_text(options.get(TENANT))):
        return original(app, name, args, kwargs, **options)
    task = options.get("task_type") or private.registered_task(app, name)
    ours = isinstance(task, AbortableTask)
    if ours and options.get("headers"):
        options["headers"] = {key: value for key, value in options["headers"].items() if key not in (JOB, DEFERRED)}
    tenant = _assign_tenant(task, args or (), kwargs or {}, options)
    if ours:
        extra = {PRIORITY: options["priority"]} if options.get("priority") is not None else {}
        if options.get("max_retries") is not None:
            extra[MAX_RETRIES] = whole_number("max_retries", options.pop("max_retries"), least=0)
        if not runtime.in_broker:
            _add_reprs(args or (), kwargs, options)
        if extra:
            options["headers"] = {**(options.get("headers") or {}), **extra}
    if not (current_batch.get() or ((ours or is_concluding()) and runtime.is_own_broker(options))):
        return original(app, name, args, kwargs, **options)

    diversion = Diversion(runtime, task if ours else None, tenant, options)
    options["router"] = options["producer"] = diversion
    try:
        return original(app, name, args, kwargs, **options)
    finally:
        diversion.release()


def wrap_send_task(original: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(app: Any, /, name: str, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any) -> Any:
        options.update(zip(_POSITIONAL, rest, strict=False))
        return send_task(original, app, name, args, kwargs, options)

    return wrapper
