"""Running one of our tasks on Celery's pool, and learning how it ended."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionInfo
from billiard.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery import signals
from celery.app import trace
from celery.app.task import Context
from celery.utils.functional import noop
from celery.worker import state
from kombu.utils.imports import symbol_by_name

from ...store.work import Grant
from .. import private
from ..abort import REVOKED
from ..attempts import exception_of, execute
from ..filing import DEFERRED, JOB

if TYPE_CHECKING:
    from .node import Node

# Celery's own logger for this line, so that filters on it go on working.
received_logger = logging.getLogger("celery.worker.strategy")

CELERYS_HEADERS = {*vars(Context), "lang", "task", "argsrepr", "kwargsrepr", "compression"}

#: Takes the run, its outcome, a detail that depends on the outcome, and the runtime in milliseconds.
Finish = Callable[["Run", str, Any, float], None]


def _note_termination(request: Any, terminated: bool, signum: Any) -> None:
    request.tenancy_run.termination = (terminated, (signum and int(signum)) or False)


class Run:
    """An attempt, as the worker's main process sees it."""

    __slots__ = ("_finish", "_node", "_started", "abort_reason", "estimate", "grant", "request", "termination")

    def __init__(self, node: Node, grant: Grant, request: Any, finish: Finish, estimate: float) -> None:
        self._node, self.grant, self.request, self.estimate = node, grant, request, estimate
        self._finish: Finish | None = finish
        self._started = time.monotonic()
        self.abort_reason: str | None = None
        self.termination: tuple[bool, Any] | None = None
        request.tenancy_run = self

    @property
    def is_over(self) -> bool:
        return self._finish is None

    def end(self, outcome: str, detail: Any = False, runtime: float | None = None) -> None:
        finish, self._finish = self._finish, None
        if finish:
            finish(self, outcome, detail, (time.monotonic() - self._started if runtime is None else runtime) * 1000)
            self._node.dispatcher.release(self.request)

    def stop(self, outcome: str, detail: Any = False, runtime: float | None = None) -> None:
        """Ends it without Celery's bookkeeping of a result."""
        state.task_ready(self.request)
        self.end(outcome, detail, runtime)

    def on_accepted(self, pid: int, at: float) -> None:
        self.request.on_accepted(pid, at)
        if self.abort_reason:
            # The child may not have existed when the abort was first posted.
            self._node.abort([self], self.abort_reason)

    def on_report(self, report: Any) -> None:
        if isinstance(report, ExceptionInfo):
            self.on_error(report)
        elif len(report) != 4:
            # gevent killed the greenlet.
            self.cut_short()
        elif report[0] is None:
            self.stop(report[1], report[2] or self.termination or False, report[3])
        else:
            result, outcome, detail, runtime = report
            try:
                self.request.on_success(result)
            finally:
                self.end(outcome, detail, runtime)

    def cut_short(self) -> None:
        """The worker killed it. That spends a delivery unless it had not started, or was revoked."""
        if self.termination or self.abort_reason == REVOKED:
            self.stop("cancelled", self.termination or False)
        else:
            self.stop("died" if self.request.time_start else "returned")

    def on_error(self, info: Any) -> None:
        error = exception_of(info)
        if self.is_over:
            return
        if self.termination or isinstance(error, Terminated) or private.was_cancelled(self.request):
            self.cut_short()
        elif isinstance(error, (WorkerLostError, SystemExit, KeyboardInterrupt, MemoryError)):
            self._node.on_death(self, info)
        else:
            try:
                self.request.on_failure(info)
            finally:
                # After a hard time limit the child lives until on_timeout has been called.
                if not isinstance(error, TimeLimitExceeded):
                    self.end("failed")

    def on_timeout(self, soft: bool, timeout: float) -> None:
        try:
            self.request.on_timeout(soft, timeout)
        finally:
            if not soft:
                self.end("failed")


class Launcher:
    """Does for one of our tasks what Celery's strategy does, less the eta and the token bucket."""

    def __init__(self, node: Node, task: Any) -> None:
        consumer = node.consumer
        self._node, self._task, self._consumer = node, task, consumer
        self._request_class = private.on_revoked_announcement(symbol_by_name(task.Request), _note_termination)
        self._trace = trace.fast_trace_task if task.app.use_fast_trace_task else trace.trace_task_ret
        self._logs = received_logger.isEnabledFor(logging.INFO)

    def request(self, message: Any, queue: str, ack: Any = noop, reject: Any = noop) -> Any:
        """Raises if the message cannot be decoded."""
        consumer, headers = self._consumer, message.headers
        if JOB in headers:
            headers = {name: value for name, value in headers.items() if name not in (JOB, DEFERRED)}
            headers["eta"] = message.headers.get(DEFERRED, headers.get("eta")) or None
        events = consumer.event_dispatcher
        request = self._request_class(
            message,
            on_ack=ack,
            on_reject=reject,
            app=self._task.app,
            hostname=consumer.hostname,
            # It would drop them, but only after each was made.
            eventer=events if events and (not events.groups or "task" in events.groups) else None,
            task=self._task,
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

    def launch(self, run: Run) -> None:
        request, task, consumer = run.request, self._task, self._consumer
        self._announce(request)
        state.task_reserved(request)
        for callback in consumer.on_task_message:
            callback(request)
        hard_limit, soft_limit = request.time_limits
        self._node.dispatcher.occupancy.occupy(request, run.estimate)
        job = consumer.pool.apply_async(
            execute,
            args=(self._trace, tuple(run.grant), task.name, request.id, request.request_dict, request.body, None, None),
            accept_callback=run.on_accepted,
            timeout_callback=run.on_timeout,
            callback=run.on_report,
            error_callback=run.on_error,
            soft_timeout=soft_limit or task.soft_time_limit,
            timeout=hard_limit or task.time_limit,
            correlation_id=request.id,
        )
        private.remember_job(request, job)
        if job is None and not run.is_over:
            # The pool has closed.
            run.stop("returned")

    def _announce(self, request: Any) -> None:
        if self._logs:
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
