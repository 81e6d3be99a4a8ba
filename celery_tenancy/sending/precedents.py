"""Repeating what Celery decided for an earlier send, where only the id, the arguments and the tenant differ.

Routing a call and filling in its options is about half of what a send costs Python. A send takes Celery's whole way
whenever that could end otherwise, or anybody could be watching it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import celery
from celery import signals
from celery.app.amqp import AMQP
from celery.app.routes import MapRoute, Router
from celery.backends.base import Backend
from celery.backends.redis import RedisBackend
from kombu.utils.uuid import uuid

from ..model.tenants import TENANT
from ..tasks.base import AbortableTask
from .backlog import Backlog

_SCALARS = frozenset({str, int, float, bool, type(None)})
#: In a shape, the objects that route, make and publish the message.
MAKERS = "tenancy_makers"
_OWN_HEADERS = ("id", "root_id", "argsrepr", "kwargsrepr", "origin")


def has_listeners() -> bool:
    return bool(
        signals.before_task_publish.receivers or signals.after_task_publish.receivers or signals.task_sent.receivers
    )


def shape_of(app: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    """What two sends must share for one to follow the other. None if this one must go Celery's way."""
    headers = options.get("headers")
    if (headers and headers.keys() != {TENANT}) or has_listeners() or app.current_worker_task:
        return None
    amqp = app.amqp
    makers = amqp.router, amqp.create_task_message, amqp.send_task_message
    return None if app.conf.task_send_sent_event else {**options, "headers": bool(headers), MAKERS: makers}


def _is_from(module: str, function: Callable[..., Any]) -> bool:
    return getattr(function, "__module__", None) == module and not hasattr(function, "__wrapped__")


def is_repeatable(send_task: Callable[..., Any], app: Any, shape: dict[str, Any]) -> bool:
    """Whether Celery's own code sends it, from options and routes that mean the same each time."""
    amqp, varying = app.amqp, ("task_id", "countdown", "eta", "expires", "reply_to", "root_id")
    return (
        _is_from(celery.Celery.__module__, send_task)
        and _is_from(AMQP.__module__, amqp.create_task_message)
        and _is_from(f"{__package__}.capture", amqp.send_task_message)
        and (type(amqp), type(amqp.router)) == (AMQP, Router)
        and all(type(route) is MapRoute for route in amqp.router.routes)
        and all(type(value) in _SCALARS or name in ("task_type", "result_cls", MAKERS) for name, value in shape.items())
        and not any(map(shape.get, varying))
        and not app.conf.task_always_eager
        # Others, such as rpc://, need a producer.
        and type(app.backend).on_task_call in (Backend.on_task_call, RedisBackend.on_task_call)
    )


@dataclass(slots=True)
class Precedent:
    shape: dict[str, Any]
    queue: str
    routable: bool
    #: The arguments that Celery gave to ``Producer.publish``.
    publish: dict[str, Any]

    def follow(
        self, backlog: Backlog, task: AbortableTask, tenant: str | None, args: Any, kwargs: Any, options: dict[str, Any]
    ) -> Any:
        app, task_id = backlog.app, uuid()
        made = app.amqp.create_task_message(
            task_id, task.name, args, kwargs, argsrepr=options.get("argsrepr"), kwargsrepr=options.get("kwargsrepr")
        )
        headers = self.publish["headers"].copy()
        for name in _OWN_HEADERS:
            headers[name] = made.headers[name]
        if tenant:
            headers[TENANT] = str(tenant)
        publish = {**self.publish, "headers": headers, "correlation_id": task_id, "reply_to": app.thread_oid}
        send = backlog.prepare(task, tenant, self.queue, self.routable, made.body, publish)
        send.check, send.is_new, send.retry_policy = (
            send.job,
            True,
            publish["retry_policy"] if publish["retry"] else None,
        )
        result = (options.get("result_cls") or app.AsyncResult)(task_id)
        result.ignored = headers["ignore_result"]
        if not result.ignored:
            app.backend.on_task_call(None, task_id)
        backlog.deliver([send])
        return result
