"""Canvases: each takes its inherited tenant when it is sent, and a group or chord is accepted whole."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from celery import group
from celery import signature as make_signature

from ..app.extension import GUARD, extension_of
from ..compat import private
from ..model.tenants import INHERITED, TENANT, ambient_tenant, inherited_tenant, tenant_id
from .batches import Batch, batched, current_batch
from .duplicates import with_survivors


def _given_tenant(canvas: Any, options: dict[str, Any]) -> str | None:
    """Takes the canvas's tenant out of the options, which Celery would lay over those of its members."""
    inherited = options.pop(INHERITED, None), canvas.options.pop(INHERITED, None)
    if TENANT not in canvas.options.get("stamped_headers", ()):
        named = options.pop(TENANT, canvas.options.get(TENANT))
        if named is not None:
            return tenant_id(named)
    return next((tenant for tenant in inherited if isinstance(tenant, str)), None)


@contextlib.contextmanager
def _under(tenant: str | None) -> Iterator[None]:
    token = ambient_tenant.set(ambient_tenant.get() if tenant is None else tenant)
    try:
        yield
    finally:
        ambient_tenant.reset(token)


def _batch_for(canvas: Any, options: dict[str, Any]) -> Batch | None:
    # Finding the app already draws on the canvas's generator.
    since, extension = time.monotonic(), extension_of(canvas.app)
    if not extension.in_use or extension.app.conf.task_always_eager or not extension.is_own_broker(options):
        return None
    guard = options.pop(GUARD, canvas.options.get(GUARD))
    if GUARD in canvas.options:
        # Celery would pass it on to a chord's callback, which is accepted along with the members.
        options[GUARD] = None
    members = canvas.tasks.tasks if isinstance(canvas.tasks, group) else canvas.tasks

    def may_stream() -> bool:
        return private.is_still_generating(members) and not extension.settings.has_send_guards

    return None if current_batch.get() else Batch(since, may_stream, guard, is_frozen="task_id" in canvas.options)


def _owned_by(signature: Any, tenant: str) -> Any:
    signature = make_signature(signature).clone()
    if signature.subtask_type in ("chain", "group", "chord"):
        return signature.set(tenant=tenant)
    signature.options.setdefault(INHERITED, tenant)
    return signature


def set_options(original: Callable[..., Any], canvas: Any, /, *args: Any, **options: Any) -> Any:
    """Celery drops the options of a canvas that it joins to another, so its tenant goes to its members."""
    if options.get(TENANT) is not None:
        tenant = tenant_id(options.pop(TENANT))
        members = canvas.tasks
        is_group = isinstance(members, group)
        canvas.tasks = _owned_by(members, tenant) if is_group else [_owned_by(each, tenant) for each in members]
        if getattr(canvas, "body", None):
            canvas.body = _owned_by(canvas.body, tenant)
    return original(canvas, *args, **options)


def chain_run(original: Callable[..., Any], chain: Any, /, *args: Any, **options: Any) -> Any:
    with _under(_given_tenant(chain, options)):
        return original(chain, *args, **options)


def apply_async(original: Callable[..., Any], group_or_chord: Any, /, *args: Any, **options: Any) -> Any:
    with _under(_given_tenant(group_or_chord, options)):
        batch = _batch_for(group_or_chord, options)
        with batched(batch) if batch else contextlib.nullcontext():
            result = original(group_or_chord, *args, **options)
    return with_survivors(result, batch.survivors) if batch and batch.survivors else result


def chord_run(original: Callable[..., Any], chord: Any, /, header: Any, body: Any, *args: Any, **options: Any) -> Any:
    if ambient_tenant.get() or extension_of(chord.app).in_use:
        # Even "no tenant" is fixed now, or the callback would take that of whichever member ends last.
        body.options.setdefault(INHERITED, str(inherited_tenant() or ""))
    return original(chord, header, body, *args, **options)


def chord_error(original: Callable[..., Any], backend: Any, callback: Any, *args: Any, **options: Any) -> Any:
    """A chord's errbacks run in the process of the member that ended last, but not under its tenant."""
    with _under(callback.options.get(INHERITED)):
        return original(backend, callback, *args, **options)
