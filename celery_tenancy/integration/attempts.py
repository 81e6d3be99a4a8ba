"""One run of a task, in the process that executes it."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback  # type: ignore[attr-defined]
from celery.exceptions import Ignore, Reject, Retry
from kombu import serialization
from kombu.exceptions import EncodeError, OperationalError

from .. import signals
from ..rules.errors import Aborted, InvalidCheckpoint
from ..rules.limits import RetryAfter
from ..rules.tenants import Tenant
from ..store import work
from ..store.messages import Envelope
from ..store.work import Grant
from .abort import REVOKED, AbortSignal
from .context import ambient_tenant, carried_tenant, current_attempt
from .inbox import inbox
from .outages import insist

logger = logging.getLogger(__name__)

LARGEST_CHECKPOINT = 2**20
_UNREAD: Any = object()


class Attempt:
    """Without a grant it is a local one: the task was called as a function, or eagerly."""

    task: Any = None
    #: Whether the task's body has been entered, so that a further call of the task is a new, local attempt.
    entered = False
    #: Celery is sending or storing what follows from the task. Giving up on that would lose work.
    concluding = False
    called_retry = False
    #: "retried" or "replaced", while another task is being sent under this one's id, and once it has been.
    handing_over: str | None = None
    successor: str | None = None
    max_retries: int | None = None
    _checkpoint: Any = _UNREAD
    _unsaved: bytes | None = None

    def __init__(self, signal: AbortSignal, tenant: Tenant | None, grant: Grant | None = None) -> None:
        self.signal, self.tenant, self.grant = signal, tenant, grant

    def resume_from(self, earlier: Attempt) -> None:
        self._checkpoint = earlier._checkpoint

    def _owner(self) -> list[Any]:
        # A replacement has the id of the task it replaces, and must not take over its checkpoint.
        return [self.task.name, self.task.request.replaced_task_nesting]

    def save_checkpoint(self, value: object) -> None:
        try:
            content_type, encoding, body = serialization.dumps(value, self.task.serializer)
        except EncodeError as error:
            raise InvalidCheckpoint(
                f"The checkpoint cannot be serialized as {self.task.serializer}: {error}"
            ) from error
        if len(body) > LARGEST_CHECKPOINT:
            raise InvalidCheckpoint(f"The checkpoint is {len(body)} bytes; the limit is {LARGEST_CHECKPOINT} (1 MiB).")
        self._checkpoint = value
        if self.grant:
            was_saved = self._unsaved is None
            self._unsaved = Envelope({"owner": self._owner()}, {}, content_type, encoding, body).pack()
            try:
                self.flush_checkpoint(insist=False)
            except OperationalError as error:
                if was_saved:
                    logger.warning(
                        "%s goes on, and its checkpoint is saved when Redis is back: %s", self.task.name, error
                    )

    def flush_checkpoint(self, *, insist: bool) -> None:
        if self.grant and self._unsaved is not None:
            answer = work.save_checkpoint(self.task.tenancy.link, self.grant, self._unsaved, insist=insist)
            self._unsaved = None
            if answer != "saved":
                self.signal.fire(answer)

    def last_checkpoint(self) -> Any:
        if self._checkpoint is _UNREAD:
            task = self.task
            packed = self.grant and insist(lambda: work.load_checkpoint(task.tenancy.link, task.request.id))
            saved = Envelope.unpack(packed) if packed else None
            self._checkpoint = None
            if saved and saved.headers["owner"] == self._owner():
                accept = serialization.prepare_accept_content([*task.app.conf.accept_content, task.serializer])
                self._checkpoint = serialization.loads(saved.body, saved.content_type, saved.content_encoding, accept)
        return self._checkpoint


def exception_of(info: Any) -> BaseException:
    error: BaseException = info.exception
    return error.exc if isinstance(error, ExceptionWithTraceback) else error


def _outcome(attempt: Attempt, error: BaseException) -> tuple[str, Any]:
    if isinstance(error, Aborted):
        return "cancelled" if (attempt.signal.reason or REVOKED) == REVOKED else "returned", False
    if isinstance(error, RetryAfter):
        return "retry_after", (error.countdown * 1000, getattr(error.limit, "name", error.limit) or False)
    if isinstance(error, (Retry, Ignore)):
        return "completed", False
    return "returned" if isinstance(error, Reject) and vars(error)["requeue"] else "failed", False


def execute(
    trace: Callable[..., Any], held: tuple[str, ...], name: str, task_id: str, *message: Any
) -> tuple[Any, ...]:
    """What the pool runs: Celery's tracer, inside an attempt.

    Returns the tracer's result (None if the attempt was interrupted), the outcome, its detail and the runtime.
    """
    grant = Grant._make(held)
    tenant = Tenant(grant.tenant, grant.tier or None) if grant.tenant else None
    attempt = Attempt(inbox.open(grant.worker, grant.ticket), tenant, grant)
    attempt_token = current_attempt.set(attempt)
    tenant_token = ambient_tenant.set(tenant or carried_tenant(message[0]) or "")
    started = time.monotonic()
    try:
        try:
            result = trace(name, task_id, *message)
        except Exception:
            result = (1, ExceptionInfo(), 0.0)
        outcome: str = "completed"
        detail: Any = False
        if result[0]:
            error = exception_of(result[1])
            outcome, detail = _outcome(attempt, error)
            if isinstance(error, (Aborted, RetryAfter)):
                result = None
        if attempt.successor and outcome != "cancelled":
            outcome, detail = "continued", attempt.successor
        if attempt.signal.aborted:
            signals.task_aborted.send(sender=attempt.task, task_id=task_id, tenant=tenant, reason=attempt.signal.reason)
        return result, outcome, detail, time.monotonic() - started
    finally:
        ambient_tenant.reset(tenant_token)
        current_attempt.reset(attempt_token)
        inbox.close(grant.worker, grant.ticket)
