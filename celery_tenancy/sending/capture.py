"""Capturing the message that Celery's ``send_task`` makes, in place of its publish."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from celery import signals
from kombu import serialization
from kombu.common import Broadcast

from ..app.bindings import destination
from ..app.extension import Extension
from ..model.errors import EnqueueRefused
from ..model.tenants import TENANT, tenant_id
from ..store.backlog import Job
from ..store.messages import call_in
from ..tasks.attempt import is_concluding
from ..tasks.base import ADDRESS, AbortableTask
from .backlog import Backlog, Send, checked_priority, on_behalf_of_task
from .batches import current_batch
from .duplicates import known_duplicate, survivor_result
from .precedents import Precedent, has_listeners


def _goes_by_name(queue: Any, route: dict[str, Any], *, is_retry: bool) -> bool:
    """Celery passes over a direct exchange. A retry stays in its queue too, whatever else shares that queue's key."""
    if queue is None or isinstance(queue, Broadcast):
        return False
    exchange, key = route.get("exchange"), route.get("routing_key")
    if (route.get("exchange_type") or getattr(queue.exchange, "type", "direct")) == "direct":
        return not (exchange and key)
    return is_retry and not (exchange or key)


class Capture:
    """Stands in for Celery's router and producer during one ``send_task``.

    Everything else about the send stays Celery's: signals, events, and the result backend's set-up.
    """

    _acquired: contextlib.ExitStack | None = None
    #: Where Celery's route ends. Unless that is ``_is_sure``, the broker routes the message and a worker adopts it.
    _queue = ""
    _is_sure = _routable = False
    #: Whether the guards have allowed the call for ``_tenant`` already.
    _checked = False
    may_merge = False
    _errbacks: Any = None
    job: Job | None = None
    #: Set if later sends of this shape may follow this one.
    shape: dict[str, Any] | None = None

    def __init__(
        self, extension: Extension, task: AbortableTask | None, tenant: str | None, guard: Any, options: dict[str, Any]
    ):
        self._extension, self._task, self._tenant = extension, task, tenant
        self._backlog: Backlog = extension.backlog
        self._batch = current_batch.get()
        self._guarded = task is not None and self._backlog.is_guarded(
            self._batch.guard if guard is None and self._batch else guard
        )
        self._is_retry = bool(options.get("retries"))
        self._router = options.get("router") or extension.app.amqp.router
        self._producer = options.pop("producer", None) or options.pop("publisher", None)
        if options.get("connection"):
            self._producer = extension.app.amqp.Producer(options.pop("connection"), auto_declare=False)
        self.connection = extension.broker
        if task and (task._tenancy.key_rule or task._tenancy.preemptible):
            if self._backlog.in_broker:
                task._tenancy.require_redis_backlog()
            self.may_merge, self._errbacks = not self._is_awaited(options), options.get("link_error")

    def _is_awaited(self, options: dict[str, Any]) -> bool:
        """Whether something follows the task, or a canvas that was sent earlier waits for this very id."""
        if any(map(options.get, ("chain", "chord", "link"))) or on_behalf_of_task.get() or is_concluding():
            return True
        is_frozen = self._batch.is_frozen if self._batch else options.get("task_id")
        return bool(is_frozen and self._extension.app.current_worker_task)

    def shortcut(self, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        """In a run of duplicates, the result of one more. A receiver of the signals could still change its key."""
        plan = self._task._tenancy if self._task else None
        if not (plan and plan.had_duplicate) or self._batch or has_listeners():
            return None
        return known_duplicate(self._extension.app, plan, args, kwargs, self._tenant, options)

    def result_of(self, result: Any) -> Any:
        survivor_id = self.job and self.job.survivor
        if self._task:
            self._task._tenancy.had_duplicate = bool(survivor_id)
        return survivor_result(result, survivor_id) if survivor_id else result

    def _keyed(self, task: AbortableTask, job: Job, args: Any, kwargs: Any) -> Job:
        job.key = task._tenancy.key(args, kwargs, job.lane.tenant, may_merge=self.may_merge, errbacks=self._errbacks)
        return job

    def _outline(self, task: AbortableTask, args: Any, kwargs: Any) -> Job:
        job = self._backlog.outline(task, args, kwargs, self._tenant, self._queue, self._routable)
        return self._keyed(task, job, args, kwargs)

    def route(self, options: dict[str, Any], name: str, *call: Any) -> Any:
        router, default = self._router, self._extension.queues.default
        unrouted = not options.get("queue")
        if unrouted and not router.routes:
            route = {key: value for key, value in options.items() if value is not None}
            route["queue"] = router.queues[default]
        else:
            route = router.route(options, name, *call)
        if self._task:
            queue: Any = route.get("queue")
            if queue is None and route.get("exchange") is None:
                queue = router.queues[default]
            if _goes_by_name(queue, route, is_retry=self._is_retry):
                self._queue, self._is_sure = queue.name, True
            else:
                self._queue, self._is_sure = destination(router.queues, queue, route)
            if unrouted and self._queue == default:
                named = router.routes and router.lookup_route(name, *call[:2], options, *call[2:])
                self._routable = not (named and (isinstance(named, str) or named.get("queue")))
        return route

    def _check_of(self, args: Any, kwargs: Any) -> Job | None:
        return self._outline(self._task, args, kwargs) if self._task and self._guarded else None

    def check_only(self, name: str, args: Any, kwargs: Any, options: dict[str, Any], pending: int) -> None:
        route = self.route(options, name, args, kwargs, self._task)
        if self._task:
            checked_priority(route.get("priority"))
            serialization.dumps((args, kwargs), route.get("serializer") or self._extension.app.conf.task_serializer)
            check = self._outline(self._task, args, kwargs)
            if self._guarded:
                self._backlog.check([check], None, pending)

    def send(self, sender: Callable[..., Any], name: str, message: Any, options: dict[str, Any]) -> None:
        """Goes around Celery's ``send_task_message``, whose signals must not tell of a task that is then refused."""
        batch = self._batch
        if batch and has_listeners():
            context = copy_context()
            context.run(current_batch.set, None)
            check, self._checked = self._check_of(*call_in(message.body)), True
            batch.postpone(self._backlog, check, partial(context.run, sender, self, name, message, **options))
        else:
            try:
                if self._guarded and signals.before_task_publish.receivers:
                    self._check_first(message, options)
                sender(self, name, message, **options)
            except EnqueueRefused:
                # The result backend has begun to listen for it.
                app = self._extension.app
                app.backend.remove_pending_result(app.AsyncResult(message.headers.get("id") or message.body["id"]))
                raise
        if batch:
            batch.member_made(self._producer)

    def _check_first(self, message: Any, options: dict[str, Any]) -> None:
        conf, check = self._extension.app.conf, self._check_of(*call_in(message.body))
        retries = conf.task_publish_retry if options.get("retry") is None else options["retry"]
        policy = {**conf.task_publish_retry_policy, **(options.get("retry_policy") or {})} if retries else None
        self._backlog.check([check] if check else [], policy)
        self._checked = True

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
        # The task-sent event comes here too.
        is_task = not isinstance(body, dict) or "task" in body
        if self._task and not is_task:
            body.setdefault(TENANT, str(self._tenant) if self._tenant else None)
        send = self._prepare(self._task, body, options) if self._task and is_task else Send(None, body, options)
        if self._batch:
            self._batch.add(self._backlog, send)
        else:
            self._backlog.deliver([send], self._producer)

    def _prepare(self, task: AbortableTask, body: Any, options: dict[str, Any]) -> Send:
        # Celery makes a property of every option, though these two are headers already.
        options.pop("argsrepr", None)
        options.pop("kwargsrepr", None)
        if signals.before_task_publish.receivers:
            self._heed_receivers(task, body, options["headers"])
        if self._is_sure:
            if exchange := options["exchange"]:
                address = [getattr(exchange, "name", exchange), options["routing_key"]]
                options["headers"] = {ADDRESS: address, **(options["headers"] or {})}
            if self.shape and self._guarded and type(body) is tuple and not options["headers"]["expires"]:
                headers = {name: value for name, value in options["headers"].items() if name != TENANT}
                published = {**options, "headers": headers}
                task._tenancy.precedent = Precedent(self.shape, self._queue, self._routable, published)
            send = self._backlog.prepare(task, self._tenant, self._queue, self._routable, body, options)
            if send.job and task._tenancy.key_rule:
                self.job = self._keyed(task, send.job, *call_in(body))
        else:
            send = Send(None, body, options)
        if self._guarded and not self._checked:
            send.check = send.job or self._check_of(*call_in(body))
        send.is_new = self._guarded
        send.retry_policy = options["retry_policy"] if options["retry"] else None
        return send

    def _heed_receivers(self, task: AbortableTask, body: Any, headers: dict[str, Any]) -> None:
        """A receiver of ``before_task_publish`` may have named the tenant, or changed the argument that does."""
        (args, kwargs), named = call_in(body), headers.get(TENANT)
        given = self._tenant if named is None else tenant_id(named, "The tenant header")
        tenant = task._tenancy.tenant(args, kwargs, None, given)
        if tenant != self._tenant:
            self._tenant, self._checked = tenant, False
        if tenant:
            headers[TENANT] = str(tenant)
            if isinstance(headers.get("headers"), dict):
                headers["headers"] = {**headers["headers"], TENANT: str(tenant)}


def create_task_sender(original: Callable[..., Any], amqp: Any) -> Callable[..., Any]:
    sender = original(amqp)

    def send_task_message(producer: Any, name: str, message: Any, *args: Any, **options: Any) -> Any:
        if type(producer) is Capture:
            return producer.send(sender, name, message, options)
        return sender(producer, name, message, *args, **options)

    return send_task_message
