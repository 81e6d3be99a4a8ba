"""Handing one of our tasks to Celery's pool."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from queue import Empty
from typing import Any

from billiard.compat import mem_rss
from celery import signals
from celery.app import trace
from celery.app.task import Context
from celery.utils.functional import noop
from celery.worker import state
from kombu.utils.imports import symbol_by_name

from ..compat import prefork, private
from ..model.outcomes import Cancelled, Failed, Returned, Unstarted
from ..model.tenants import carried_tenant
from ..sending.backlog import stamp_marks
from ..store.removal import id_mark
from ..store.work import Grant
from ..tasks.abort_channel import Recent, recent
from ..tasks.attempt import Report, execute
from ..tasks.base import ADDRESS, own_tasks
from ..tasks.events import TenantEvents
from ..tasks.outages import NoRoom, make_insistent
from .attempts import AttemptHandle, LastReport
from .dispatcher import Dispatcher
from .occupancy import Queued

# Celery's own logger for this line, so that filters on it go on working.
received_logger = logging.getLogger("celery.worker.strategy")

CELERYS_HEADERS = {*vars(Context), "lang", "task", "argsrepr", "kwargsrepr", "compression", ADDRESS}
OVERHEARD_SECONDS = 2


def marks_of(request: Any) -> list[str]:
    """What a revoke can name it by."""
    return [id_mark(request.id), *stamp_marks(request.stamps or {})]


def run(tracked: Any, *call: Any) -> Report:
    """``tracked`` is the task if Celery stores its STARTED state, which it does before our base class has a say."""
    started = time.monotonic()
    if tracked:
        make_insistent(tracked.backend)
    try:
        return execute(*call)
    except NoRoom as gave_up:
        return Report(None, gave_up.outcome, time.monotonic() - started)


def run_in_child(
    most_memory: float | None, tracked: Any, tracer: Any, held: tuple[Any, ...], *call: Any
) -> Report | LastReport:
    ticket = Grant._make(held).ticket
    recent.append(Recent(ticket))
    report = run(tracked, tracer, held, *call)
    recent[-1] = Recent(ticket, report.outcome, report.seconds)
    return LastReport(report) if most_memory and mem_rss() > most_memory else report


def _note_termination(request: Any, terminated: bool, signum: Any) -> None:
    if request.tenancy_attempt:
        request.tenancy_attempt.termination = Cancelled(terminated, signum and int(signum))


def _run_queued(attempt: AttemptHandle, queued: Queued, args: tuple[Any, ...]) -> Report:
    """What a thread does with a task that has waited in its pool's queue."""
    try:
        # With no time left, this raises ValueError.
        queued.seats.get(timeout=queued.late_at - time.monotonic())
    except (Empty, ValueError):
        queued.give_all_back()
        return Report(None, Unstarted(), None)
    try:
        attempt.on_accepted(os.getpid(), time.monotonic())
        return run(*args)
    finally:
        queued.seats.put(None)


def _withdraw(attempt: AttemptHandle, job: Any) -> None:
    if private.cancel_unstarted(job):
        attempt.stop(Unstarted())


class Launcher:
    """Does for our tasks what Celery's strategy does, less the eta and the token bucket."""

    def __init__(self, consumer: Any, dispatcher: Dispatcher, fail: Callable[[Any, Exception], None]) -> None:
        self._consumer, self._dispatcher, self._fail = consumer, dispatcher, fail
        self._entry: Callable[..., Any] = run
        if dispatcher.has_children:
            most_memory = consumer.pool.options["max_memory_per_child"] if dispatcher.children else None
            self._entry = partial(run_in_child, most_memory)
        self._overheard: tuple[set[str], float] = set(), 0
        dispatcher.may_queue = self.announces_nothing
        self.tasks = own_tasks(consumer.app)
        self._request_classes = {
            name: private.on_revoked_announcement(symbol_by_name(task.Request), _note_termination)
            for name, task in self.tasks.items()
        }

    def _task_events(self) -> Any:
        """The worker's event dispatcher, unless it drops the events of tasks."""
        events = self._consumer.event_dispatcher
        return events if events and (not events.groups or "task" in events.groups) else None

    def request(self, message: Any, headers: dict[str, Any], queue: str, ack: Any = noop, reject: Any = noop) -> Any:
        """Raises if the message cannot be decoded."""
        consumer, name = self._consumer, headers["task"]
        events = self._task_events()
        request = self._request_classes[name](
            message,
            on_ack=ack,
            on_reject=reject,
            app=consumer.app,
            hostname=consumer.hostname,
            # It would drop them, but only after each was made.
            eventer=TenantEvents(events, carried_tenant(headers)) if events else None,
            task=self.tasks[name],
            connection_errors=consumer.connection_errors,
            body=message.payload,
            headers=headers,
            decoded=True,
        )
        # Celery works these out in the task's process, at several times the cost.
        own = {name: headers[name] for name in headers.keys() - CELERYS_HEADERS}
        # Datadog and Sentry put theirs one level down.
        if isinstance(nested := headers.get("headers"), dict):
            own.update(nested)
        request.request_dict["headers"] = own or None
        # Not a tier's queue: a retry goes where this says, and from there to the tenant's tier as it is then.
        exchange, routing_key = request.request_dict.pop(ADDRESS, ("", queue))
        request.delivery_info.update(exchange=exchange, routing_key=routing_key)
        return request

    def overhear(self, marks: Iterable[str]) -> None:
        """Any thread may call it. Until Redis has this revoke, it still grants the tasks that it names."""
        earlier, until = self._overheard
        now = time.monotonic()
        self._overheard = {*marks, *(earlier if now < until else ())}, now + OVERHEARD_SECONDS

    def _was_overheard(self, request: Any) -> bool:
        marks, until = self._overheard
        return bool(marks) and time.monotonic() < until and not marks.isdisjoint(marks_of(request))

    def launch(self, attempt: AttemptHandle) -> None:
        try:
            if (state.revoked and attempt.request.id in state.revoked) or self._was_overheard(attempt.request):
                # The worker has heard a revoke that Redis does not have yet.
                attempt.stop(Cancelled())
                return
            may_start = self._dispatcher.active and attempt.ledger.may_start(attempt)
            # Without a job, the pool has closed, or the solo pool has run the task already.
            if not (may_start and self._submit(attempt)) and not attempt.is_over:
                attempt.stop(Returned())
        except Exception as error:
            # Such as arguments that cannot be pickled for the child. The other claims must still start.
            self._fail(attempt.request.message, error)
            attempt.stop(Failed.of(error))

    def _submit(self, attempt: AttemptHandle) -> bool:
        request, task, consumer = attempt.request, attempt.request.task, self._consumer
        tracer = trace.fast_trace_task if consumer.app.use_fast_trace_task else trace.trace_task_ret
        self._announce(request)
        state.task_reserved(request)
        for callback in consumer.on_task_message:
            callback(request)
        hard_limit, soft_limit = request.time_limits
        occupancy = self._dispatcher.occupancy
        occupancy.occupy(request, attempt.grant.tenant, attempt.estimate)
        call = (task.name, request.id, request.request_dict, request.body, None, None)
        args = (task if task.track_started else None, tracer, tuple(attempt.grant), *call)
        if attempt.queued:
            job = consumer.pool.apply_async(_run_queued, (attempt, attempt.queued, args), callback=attempt.on_report)
            self._dispatcher.ahead.queued.append(partial(_withdraw, attempt, job))
            return True
        job = consumer.pool.apply_async(
            self._entry,
            args=args,
            accept_callback=attempt.on_accepted,
            timeout_callback=attempt.on_timeout,
            callback=attempt.on_report,
            error_callback=attempt.on_error,
            soft_timeout=soft_limit or task.soft_time_limit,
            timeout=hard_limit or task.time_limit,
            correlation_id=request.id,
        )
        private.remember_job(request, job)
        if job is not None and (children := self._dispatcher.children):
            prefork.write_now(consumer.pool, consumer.hub, job)
            if children.autoscaler:
                children.keep_up(len(occupancy.busy))
        return job is not None

    def announces_nothing(self) -> bool:
        """Otherwise a task that went back from a thread pool's queue would be heard of twice."""
        events = self._task_events()
        sends_events = events and events.enabled
        return not (sends_events or signals.task_received.receivers or received_logger.isEnabledFor(logging.INFO))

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
