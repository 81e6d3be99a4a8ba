"""Capturing the message that Celery's ``send_task`` makes, in place of its publish."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from kombu.common import Broadcast

from ..app.extension import Extension, extension_of
from ..compat import private
from ..model.tenants import INHERITED, TENANT, ambient_tenant, key_text
from ..model.text import whole_number
from ..tasks.attempt import is_concluding
from ..tasks.base import MAX_RETRIES, AbortableTask
from .backlog import DEFERRED, JOB, PRIORITY, Backlog, Send
from .batches import current_batch
from .naming import assign_tenant

_POSITIONAL = ("countdown", "eta", "task_id", "producer", "connection", "router", "result_cls", "expires")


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


class Capture:
    """Stands in for Celery's router and producer during one ``send_task``.

    Everything else about the send stays Celery's: signals, events, and the result backend's set-up.
    """

    def __init__(self, extension: Extension, task: AbortableTask | None, tenant: str | None, options: dict[str, Any]):
        self._extension, self._task, self._tenant = extension, task, tenant
        self._router = options.get("router") or extension.app.amqp.router
        self._producer = options.pop("producer", None) or options.pop("publisher", None)
        if options.get("connection"):
            self._producer = extension.app.amqp.Producer(options.pop("connection"), auto_declare=False)
        self._acquired: contextlib.ExitStack | None = None
        self._queue: Any = None
        self._routable = False
        self.connection = extension.broker

    def route(self, options: dict[str, Any], name: str, *call: Any) -> Any:
        unrouted = not options.get("queue")
        if unrouted and not self._router.routes:
            route = {key: value for key, value in options.items() if value is not None}
            route["queue"] = self._router.queues[self._extension.queues.default]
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
        if self._task and unrouted and queue.name == self._extension.queues.default:
            named = self._router.routes and self._router.lookup_route(name, *call[:2], options, *call[2:])
            self._routable = not (named and (isinstance(named, str) or named.get("queue")))
        return route

    @property
    def channel(self) -> Any:
        """The ``rpc://`` backend declares its reply queue on this."""
        if self._producer is None:
            self._acquired = contextlib.ExitStack()
            self._producer = self._acquired.enter_context(self._extension.app.producer_or_acquire())
        return self._producer.channel

    def revive(self, _connection: Any) -> None:
        """Celery calls this between tries. Each try takes a producer afresh."""

    def release(self) -> None:
        if self._acquired:
            self._acquired.close()

    def publish(self, body: Any, **options: Any) -> None:
        backlog: Backlog = self._extension.backlog
        if self._task and self._queue and "task" in (options.get("headers") or ()):
            send = backlog.prepare(self._task, self._tenant, self._queue.name, self._routable, body, options)
        else:
            send = Send(None, body, options)
        batch = current_batch.get()
        if batch:
            batch.add(backlog, send)
        else:
            backlog.deliver([send], self._producer)


def send_task(
    original: Callable[..., Any],
    app: Any,
    /,
    name: str,
    args: Any = None,
    kwargs: Any = None,
    *rest: Any,
    **options: Any,
) -> Any:
    options.update(zip(_POSITIONAL, rest, strict=False))
    extension = extension_of(app)
    if not app.finalized and app.autofinalize and extension.in_use:
        app.finalize()
    if not (extension.in_use or ambient_tenant.get() or options.get(INHERITED) or key_text(options.get(TENANT))):
        return original(app, name, args, kwargs, **options)
    task = options.get("task_type") or private.registered_task(app, name)
    ours = isinstance(task, AbortableTask)
    if ours and options.get("headers"):
        options["headers"] = {key: value for key, value in options["headers"].items() if key not in (JOB, DEFERRED)}
    tenant = assign_tenant(task, args or (), kwargs or {}, options)
    if ours:
        extra = {PRIORITY: options["priority"]} if options.get("priority") is not None else {}
        if options.get("max_retries") is not None:
            extra[MAX_RETRIES] = whole_number("max_retries", options.pop("max_retries"), least=0)
        _add_reprs(args or (), kwargs, options)
        if extra:
            options["headers"] = {**(options.get("headers") or {}), **extra}
    if not (current_batch.get() or ((ours or is_concluding()) and extension.is_own_broker(options))):
        return original(app, name, args, kwargs, **options)

    capture = Capture(extension, task if ours else None, tenant, options)
    options["router"] = options["producer"] = capture
    try:
        return original(app, name, args, kwargs, **options)
    finally:
        capture.release()
