"""Giving a final Celery result to tasks that will not run, or handing them back to the broker."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any

from billiard.exceptions import WorkerLostError
from celery import signals, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from celery.utils.functional import noop
from kombu.exceptions import KombuError, OperationalError
from kombu.serialization import prepare_accept_content

from ..app.queues import Queues
from ..compat import private
from ..model.tenants import ambient_tenant, carried_tenant
from ..sending.backlog import on_behalf_of_task
from ..sending.publisher import Publisher
from ..store import removal
from ..store.connection import Store
from ..store.messages import Envelope
from ..store.removal import Ending

logger = logging.getLogger(__name__)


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


class Revoked(TaskRevokedError):
    """Becomes Celery's plain ``TaskRevokedError``. ``how`` has the arguments of its ``task_revoked``."""

    def __init__(self, *, terminated: bool = False, signum: int | None = None, expired: bool = False) -> None:
        super().__init__("terminated" if terminated else "expired" if expired else "revoked")
        self.how = {"terminated": terminated, "signum": signum, "expired": expired}


def _error_of(ending: Ending) -> Exception:
    if ending.verdict == "lost":
        return WorkerLostError(f"The task's process or worker died on all of its {ending.detail} deliveries.")
    terminated, signum = ending.detail or (False, None)
    return Revoked(terminated=terminated, signum=signum or None, expired=ending.verdict == "expired")


class Results:
    """The one way to a final result for a task that Celery's tracer does not see to its end."""

    def __init__(self, app: Any, store: Store, queues: Queues, loan: float, send_event: Callable[..., Any] = noop):
        self._app, self._store, self._queues, self._loan, self._send_event = app, store, queues, loan, send_event

    def write(self, name: str, task_id: str, message: Any, error: Exception) -> None:
        task, request = private.registered_task(self._app, name), _context(task_id, message)
        backend, revoked = (task or self._app).backend, error.how if isinstance(error, Revoked) else None
        # Celery's own revoke stores REVOKED whatever ignore_result says.
        wanted = bool(revoked) or not request.ignore_result or bool(task and task.store_errors_even_if_ignored)
        state, stored = (states.REVOKED, TaskRevokedError(*error.args)) if revoked else (states.FAILURE, error)
        behalf, tenant = on_behalf_of_task.set(True), ambient_tenant.set(carried_tenant(request.headers) or "")
        try:
            # mark_as_revoked would leave the rest of a chain pending for good.
            backend.mark_as_failure(
                task_id, stored, request=request, store_result=wanted, call_errbacks=False, state=state
            )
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
        if revoked:
            if message is not None:
                signals.task_revoked.send(task, request=request, **revoked)
            self._send_event(type="task-revoked", uuid=task_id, **revoked)
        else:
            logger.error("Task %s[%s] failed: %r", name, task_id, error)
            call = {"args": request.args, "kwargs": request.kwargs}
            signals.task_failure.send(task, task_id=task_id, exception=error, traceback=None, einfo=None, **call)
            self._send_event(type="task-failed", uuid=task_id, exception=repr(error))

    def write_owed(self, queues: Iterable[str], progress: Callable[[int], object] | None = None) -> bool:
        """Deals with the endings that are due. Returns whether some have to wait a moment longer."""
        accept, postponed = prepare_accept_content(self._app.conf.accept_content), False
        with Publisher(self._app, self._queues) as publisher:
            for queue in queues:
                written: list[str] = []
                while True:
                    endings, later = removal.take_endings(self._store, queue=queue, written=written, loan=self._loan)
                    postponed, written = postponed or later, []
                    if not endings:
                        break
                    for ending in endings:
                        message = Envelope.unpack(ending.message).as_message(queue, accept) if ending.message else None
                        if ending.verdict == "released":
                            publisher.publish(message, queue)
                        else:
                            self.write(ending.task, ending.id, message, _error_of(ending))
                        written.append(ending.job)
                    if progress:
                        progress(len(written))
        return postponed
