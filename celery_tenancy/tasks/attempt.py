"""One run of a task, in the process that executes it."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback  # type: ignore[attr-defined]
from celery.exceptions import Ignore, Reject, Retry

from .. import signals
from ..model.errors import Aborted
from ..model.limits import Limit, RetryAfter
from ..model.outcomes import COMPLETED, Cancelled, Continued, Failed, Outcome, Postponed, Requeued, Returned
from ..model.tenants import Tenant, ambient_tenant, carried_tenant
from ..store.work import Grant
from .abort import REVOKED, AbortSignal, open_signals
from .checkpoints import Checkpoint
from .costs import Costs


class Attempt:
    """Without a grant it is a local one: the task was called as a function, or eagerly."""

    task: Any = None
    #: The first of the task's ``__call__`` methods that was entered. Entering it again is a new, local attempt.
    entry: object = None
    #: The task was called as a function.
    is_call = False
    #: Celery is sending or storing what follows from the task. Giving up on that would lose work.
    concluding = False
    called_retry = False
    #: "retried" or "replaced", while another task is being sent under this one's id, and once it has been.
    handing_over: str | None = None
    successor: str | None = None
    max_retries: int | None = None
    checkpoint: Checkpoint | None = None
    costs: Costs | None = None
    #: What the task raised. Celery passes on a stand-in for an error that cannot be pickled.
    error: Exception | None = None
    #: What ends its coroutine at the hard time limit. Celery never retries after that.
    hard_limit: Exception | None = None

    def __init__(self, signal: AbortSignal, tenant: Tenant | None, grant: Grant | None = None) -> None:
        self.signal, self.tenant, self.grant = signal, tenant, grant

    def flush(self) -> None:
        """Waits until Redis has what an outage kept from it."""
        if self.costs:
            self.costs.flush(insist=True)
        if self.checkpoint:
            self.checkpoint.flush(insist=True)


current_attempt: ContextVar[Attempt | None] = ContextVar("current_attempt", default=None)


def is_concluding() -> bool:
    attempt = current_attempt.get()
    return attempt is not None and attempt.concluding


class Report(NamedTuple):
    """What the pool hands back to the worker's main process."""

    #: What Celery's tracer returned. None if the attempt was interrupted, and so has no result.
    traced: Any
    outcome: Outcome
    #: None if it never started.
    seconds: float | None


def exception_of(info: Any) -> BaseException:
    error: BaseException = info.exception
    return error.exc if isinstance(error, ExceptionWithTraceback) else error


def _outcome(attempt: Attempt, error: BaseException | None, info: Any) -> Outcome:
    if error is None and not attempt.successor:
        return COMPLETED
    if isinstance(error, Aborted) and (attempt.signal.reason or REVOKED) == REVOKED:
        return Cancelled()
    if attempt.successor:
        return Continued(attempt.successor)
    if isinstance(error, RetryAfter):
        return Postponed(error.countdown * 1000, error.limit.name if isinstance(error.limit, Limit) else error.limit)
    if isinstance(error, Aborted):
        return Returned()
    if isinstance(error, Reject) and vars(error)["requeue"]:
        return Requeued()
    if error is None or isinstance(error, (Retry, Ignore)):
        return COMPLETED
    return Failed.of(attempt.error or error, info.traceback)


def execute(trace: Callable[..., Any], held: tuple[Any, ...], name: str, task_id: str, *message: Any) -> Report:
    """What the pool runs: Celery's tracer, inside an attempt."""
    grant = Grant._make(held)
    tenant = Tenant(grant.tenant, grant.tier or None) if grant.tenant else None
    attempt = Attempt(open_signals.open(grant.worker, grant.ticket), tenant, grant)
    attempt_token = current_attempt.set(attempt)
    tenant_token = ambient_tenant.set(tenant or carried_tenant(message[0]) or "")
    started = time.monotonic()
    try:
        try:
            traced = trace(name, task_id, *message)
        except Exception:
            traced = (1, ExceptionInfo(), 0.0)
        failed, info, _ = traced
        error = exception_of(info) if failed else None
        if attempt.signal.aborted:
            signals.task_aborted.send(sender=attempt.task, task_id=task_id, tenant=tenant, reason=attempt.signal.reason)
        interrupted = isinstance(error, (Aborted, RetryAfter))
        return Report(None if interrupted else traced, _outcome(attempt, error, info), time.monotonic() - started)
    finally:
        ambient_tenant.reset(tenant_token)
        current_attempt.reset(attempt_token)
        attempt.error = None
        open_signals.close(grant.worker, grant.ticket)
