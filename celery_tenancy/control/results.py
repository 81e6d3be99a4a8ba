"""Giving a final Celery result, event and signal to a task that will not run."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from billiard.exceptions import WorkerLostError
from celery import signals, states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import BackendError, TaskRevokedError
from celery.utils.functional import noop
from kombu.exceptions import KombuError, OperationalError
from redis.exceptions import OutOfMemoryError

from ..compat import private, result_batches
from ..model.errors import StoreUnavailable
from ..model.tenants import ambient_tenant, carried_tenant
from ..sending.backlog import on_behalf_of_task
from ..store.retries import OUTAGES
from ..tasks.outages import make_insistent, replacing_message

logger = logging.getLogger(__name__)


class Revoked(TaskRevokedError):
    """Becomes Celery's plain ``TaskRevokedError``. ``how`` has the arguments of its ``task_revoked``."""

    def __init__(self, *, terminated: bool = False, signum: int | None = None, expired: bool = False) -> None:
        super().__init__("terminated" if terminated else "expired" if expired else "revoked")
        self.how = {"terminated": terminated, "signum": signum, "expired": expired}


class BackendFull(StoreUnavailable):
    """The result backend has no room for a result."""


def request_of(task_id: str, message: Any) -> Any:
    """What Celery needs to end the task's chain or chord. ``args`` is None if the body cannot be read."""
    if message is None:
        return Context(id=task_id, delivery_info={})
    fields = {**message.headers, "id": task_id, "delivery_info": message.delivery_info}
    fields.update({name: message.properties.get(name) for name in ("reply_to", "correlation_id")})
    with contextlib.suppress(KombuError, TypeError, ValueError):
        fields["args"], fields["kwargs"], embedded = message.payload if message.body else ((), {}, None)
        fields.update(embedded or {})
    return Context(fields)


@contextlib.contextmanager
def _on_behalf_of(request: Any, backend: Any) -> Iterator[None]:
    """Whatever will pass comes out of it as an ``OperationalError``."""
    make_insistent(backend)
    behalf, replacing = on_behalf_of_task.set(True), replacing_message.set(True)
    tenant = ambient_tenant.set(carried_tenant(request.headers) or "")
    try:
        yield
    except OutOfMemoryError as error:
        raise BackendFull(f"The result backend is full: {error}") from error
    except OperationalError:
        raise
    except Exception as error:
        cause = error.__context__ if isinstance(error, BackendError) else error
        if isinstance(cause, OUTAGES) or backend.exception_safe_to_retry(cause):
            raise StoreUnavailable(f"Cannot reach the result backend: {cause}") from error
        raise
    finally:
        ambient_tenant.reset(tenant)
        replacing_message.reset(replacing)
        on_behalf_of_task.reset(behalf)


class Results:
    """The one way to a final result for a task that Celery's tracer does not see to its end."""

    def __init__(self, app: Any, send_event: Callable[..., Any] = noop):
        self._app, self._send_event = app, send_event

    def _backend(self, name: str) -> Any:
        return (private.registered_task(self._app, name) or self._app).backend

    def has_backend(self, name: str) -> bool:
        return not isinstance(self._backend(name), DisabledBackend)

    def write(self, name: str, task_id: str, message: Any, error: Exception) -> None:
        """For a worker, which does both parts."""
        request = request_of(task_id, message)
        if self.store(name, request, error):
            self.announce(name, request, error)

    def store(self, name: str, request: Any, error: Exception) -> bool:
        """Returns False if the task turns out to have succeeded."""
        backend = self._backend(name)
        with _on_behalf_of(request, backend):
            if isinstance(error, WorkerLostError) and self.has_backend(name) and backend.persistent:
                stored = backend.get_task_meta(request.id, cache=False)
                if stored["status"] == states.SUCCESS:
                    # It sent its links before it stored that, but may have died before it told its chord.
                    backend.mark_as_done(request.id, stored["result"], request=request, store_result=False)
                    return False
            self._mark(backend, name, request, error)
        if request.errbacks and not isinstance(error, Revoked):
            try:
                with _on_behalf_of(request, backend):
                    private.call_errbacks(backend, request, error)
            except OperationalError:
                raise
            except Exception:
                logger.exception("An errback of %s[%s] failed.", name, request.id)
        return True

    def store_revokes(self, revokes: Mapping[str, tuple[str, Any, Exception]]) -> set[str]:
        """Stores together those that no chain or chord follows, where the backend allows. Returns their keys.

        Each value has what ``store`` takes.
        """
        by_backend: dict[Any, list[str]] = {}
        for key, (name, request, _) in revokes.items():
            if not (request.chain or request.chord) and result_batches.can_batch(backend := self._backend(name)):
                by_backend.setdefault(backend, []).append(key)
        for backend, keys in by_backend.items():
            ids = [revokes[key][1].id for key in keys]
            with _on_behalf_of(Context(), backend), result_batches.batched(backend, ids) as batch:
                for key in keys:
                    self._mark(batch, *revokes[key])
        return {key for keys in by_backend.values() for key in keys}

    def _mark(self, backend: Any, name: str, request: Any, error: Exception) -> None:
        task, revoked = private.registered_task(self._app, name), isinstance(error, Revoked)
        # Celery's own revoke stores REVOKED whatever ignore_result says.
        wanted = revoked or not request.ignore_result or bool(task and task.store_errors_even_if_ignored)
        state, stored = (states.REVOKED, TaskRevokedError(*error.args)) if revoked else (states.FAILURE, error)
        # mark_as_revoked would leave the rest of a chain pending for good.
        backend.mark_as_failure(
            request.id, stored, request=request, store_result=wanted, call_errbacks=False, state=state
        )

    def announce(self, name: str, request: Any, error: Exception) -> None:
        task, tenant = private.registered_task(self._app, name), carried_tenant(request.headers)
        if isinstance(error, Revoked):
            signals.task_revoked.send(task, request=request, **error.how)
            self._send_event(type="task-revoked", uuid=request.id, tenant=tenant, **error.how)
        else:
            logger.error("Task %s[%s] failed: %r", name, request.id, error)
            call = {"args": request.args, "kwargs": request.kwargs}
            signals.task_failure.send(task, task_id=request.id, exception=error, traceback=None, einfo=None, **call)
            self._send_event(type="task-failed", uuid=request.id, tenant=tenant, exception=repr(error))
