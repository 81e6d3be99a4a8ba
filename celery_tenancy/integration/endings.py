"""Giving a final Celery result to tasks that will not run, or handing them back to the broker."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any

import kombu
from billiard.exceptions import WorkerLostError
from celery import signals, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from kombu.exceptions import KombuError, OperationalError

from ..store import removal
from ..store.messages import Envelope
from ..store.removal import Ending
from . import private
from .context import ambient_tenant, carried_tenant
from .outbox import on_behalf_of_task
from .publisher import Publisher
from .runtime import Runtime

logger = logging.getLogger(__name__)


def as_message(envelope: Envelope, queue: str, accept: Any) -> Any:
    return kombu.Message(
        envelope.body,
        content_type=envelope.content_type,
        content_encoding=envelope.content_encoding,
        delivery_info={"exchange": "", "routing_key": queue},
        properties=envelope.properties,
        headers=envelope.headers,
        accept=accept,
    )


def _context(task_id: str, message: Any) -> Any:
    """What Celery needs to end the task's chain or chord, as far as the message can be read."""
    if message is None:
        return Context(id=task_id, delivery_info={})
    fields = {**message.headers, "id": task_id, "delivery_info": message.delivery_info}
    fields.update({name: message.properties.get(name) for name in ("reply_to", "correlation_id")})
    try:
        fields["args"], fields["kwargs"], embedded = message.payload
        fields.update(embedded or {})
    except (KombuError, TypeError, ValueError) as error:
        logger.warning("The body of task %s cannot be read, so its canvas is not told: %r", task_id, error)
    return Context(fields)


def conclude(app: Any, name: str, task_id: str, message: Any, error: Exception, **revoked: Any) -> None:
    """Stores a failure, or with ``revoked`` (the arguments of Celery's ``task_revoked``) a revoke."""
    task, request = private.registered_task(app, name), _context(task_id, message)
    backend = task.backend if task else app.backend
    # Celery's own revoke stores REVOKED whatever ignore_result says.
    wanted = bool(revoked) or not request.ignore_result or bool(task and task.store_errors_even_if_ignored)
    state = states.REVOKED if revoked else states.FAILURE
    behalf, tenant = on_behalf_of_task.set(True), ambient_tenant.set(carried_tenant(request.headers) or "")
    try:
        # mark_as_revoked would leave the rest of a chain pending for good.
        backend.mark_as_failure(task_id, error, request=request, store_result=wanted, call_errbacks=False, state=state)
        if request.errbacks and not revoked:
            try:
                private.call_errbacks(backend, request, error)
            except OperationalError:
                raise
            except Exception:
                logger.exception("An errback of %s[%s] failed.", name, task_id)
    finally:
        ambient_tenant.reset(tenant)
        on_behalf_of_task.reset(behalf)
    if revoked and message is not None:
        signals.task_revoked.send(task, request=request, **revoked)
    elif not revoked:
        logger.error("Task %s[%s] failed: %r", name, task_id, error)
        signals.task_failure.send(
            sender=task,
            task_id=task_id,
            exception=error,
            args=request.args,
            kwargs=request.kwargs,
            traceback=None,
            einfo=None,
        )


def announce(app: Any, ending: Ending, message: Any, send_event: Callable[..., Any] | None) -> None:
    if ending.verdict == "lost":
        error: Exception = WorkerLostError(
            f"The task's process or worker died on all of its {ending.detail} deliveries."
        )
        conclude(app, ending.task, ending.id, message, error)
        event: dict[str, Any] = {"type": "task-failed", "exception": repr(error)}
    else:
        terminated, signum = ending.detail or (False, None)
        how = {"terminated": terminated, "signum": signum or None, "expired": ending.verdict == "expired"}
        error = TaskRevokedError("terminated" if terminated else ending.verdict)
        conclude(app, ending.task, ending.id, message, error, **how)
        event = {"type": "task-revoked", **how}
    if send_event:
        send_event(uuid=ending.id, **event)


def write_endings(
    runtime: Runtime,
    queues: Iterable[str],
    send_event: Callable[..., Any] | None = None,
    progress: Callable[[int], object] | None = None,
) -> bool:
    """Deals with the endings that are due. Returns whether some have to wait a moment longer."""
    app, postponed = runtime.app, False
    accept = kombu.serialization.prepare_accept_content(app.conf.accept_content)
    with Publisher(runtime) as publisher:
        for queue in queues:
            written: list[str] = []
            while True:
                endings, later = removal.take_endings(
                    runtime.link, queue=queue, written=written, loan=runtime.settings.lease
                )
                postponed, written = postponed or later, []
                if not endings:
                    break
                for ending in endings:
                    message = as_message(Envelope.unpack(ending.message), queue, accept) if ending.message else None
                    if ending.verdict == "released":
                        publisher.publish(message, queue)
                    else:
                        announce(app, ending, message, send_event)
                    written.append(ending.job)
                if progress:
                    progress(len(written))
    return postponed
