"""Handing one of our tasks to Celery's pool."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from celery import signals
from celery.app import trace
from celery.app.task import Context
from celery.utils.functional import noop
from celery.worker import state
from kombu.utils.imports import symbol_by_name

from ..compat import private
from ..model.outcomes import Cancelled, Failed, Returned
from ..tasks.attempt import execute
from ..tasks.base import own_tasks
from .attempts import AttemptHandle
from .dispatcher import Dispatcher

# Celery's own logger for this line, so that filters on it go on working.
received_logger = logging.getLogger("celery.worker.strategy")

CELERYS_HEADERS = {*vars(Context), "lang", "task", "argsrepr", "kwargsrepr", "compression"}


def _note_termination(request: Any, terminated: bool, signum: Any) -> None:
    request.tenancy_attempt.termination = Cancelled(terminated, signum and int(signum))


class Launcher:
    """Does for our tasks what Celery's strategy does, less the eta and the token bucket."""

    def __init__(self, consumer: Any, dispatcher: Dispatcher, fail: Callable[[Any, Exception], None]) -> None:
        self._consumer, self._dispatcher, self._fail = consumer, dispatcher, fail
        self.tasks = own_tasks(consumer.app)
        self._request_classes = {
            name: private.on_revoked_announcement(symbol_by_name(task.Request), _note_termination)
            for name, task in self.tasks.items()
        }

    def request(self, message: Any, headers: dict[str, Any], queue: str, ack: Any = noop, reject: Any = noop) -> Any:
        """Raises if the message cannot be decoded."""
        consumer, name = self._consumer, headers["task"]
        events = consumer.event_dispatcher
        request = self._request_classes[name](
            message,
            on_ack=ack,
            on_reject=reject,
            app=consumer.app,
            hostname=consumer.hostname,
            # It would drop them, but only after each was made.
            eventer=events if events and (not events.groups or "task" in events.groups) else None,
            task=self.tasks[name],
            connection_errors=consumer.connection_errors,
            body=message.payload,
            headers=headers,
            decoded=True,
        )
        # Celery works these out in the task's process, at several times the cost.
        request.request_dict["headers"] = {name: headers[name] for name in headers.keys() - CELERYS_HEADERS} or None
        # A retry goes where this says, and from there to the tenant's tier as it is then.
        request.delivery_info.update(exchange="", routing_key=queue)
        return request

    def launch(self, attempt: AttemptHandle) -> None:
        try:
            # Without a job, the pool has closed, or the solo pool has run the task already.
            if not (self._dispatcher.active and self._submit(attempt)) and not attempt.is_over:
                attempt.stop(Returned())
        except Exception as error:
            # Such as arguments that cannot be pickled for the child. The other claims must still start.
            self._fail(attempt.request.message, error)
            attempt.stop(Failed())

    def _submit(self, attempt: AttemptHandle) -> bool:
        request, task, consumer = attempt.request, attempt.request.task, self._consumer
        tracer = trace.fast_trace_task if consumer.app.use_fast_trace_task else trace.trace_task_ret
        self._announce(request)
        state.task_reserved(request)
        for callback in consumer.on_task_message:
            callback(request)
        hard_limit, soft_limit = request.time_limits
        self._dispatcher.occupancy.occupy(request, attempt.estimate)
        job = consumer.pool.apply_async(
            execute,
            args=(tracer, tuple(attempt.grant), task.name, request.id, request.request_dict, request.body, None, None),
            accept_callback=attempt.on_accepted,
            timeout_callback=attempt.on_timeout,
            callback=attempt.on_report,
            error_callback=attempt.on_error,
            soft_timeout=soft_limit or task.soft_time_limit,
            timeout=hard_limit or task.time_limit,
            correlation_id=request.id,
        )
        private.remember_job(request, job)
        return job is not None

    def _announce(self, request: Any) -> None:
        if received_logger.isEnabledFor(logging.INFO):
            data = {
                "id": request.id,
                "name": request.name,
                "args": request.argsrepr,
                "kwargs": request.kwargsrepr,
                "eta": request.eta,
            }
            received_logger.info(trace.LOG_RECEIVED, data, extra={"data": data})
        if signals.task_received.receivers:
            signals.task_received.send(sender=self._consumer, request=request)
        if request.eventer and request.eventer.enabled:
            request.send_event(
                "task-received",
                name=request.name,
                args=request.argsrepr,
                kwargs=request.kwargsrepr,
                root_id=request.root_id,
                parent_id=request.parent_id,
                retries=request.request_dict.get("retries", 0),
                eta=request.eta and request.eta.isoformat(),
                expires=request.expires and request.expires.isoformat(),
            )
