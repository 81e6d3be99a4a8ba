"""Where every send comes in: ``send_task`` names the call's tenant, reads its options, and chooses its way."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from kombu.utils.functional import maybe_list

from ..app.extension import CHECK_ONLY, GUARD, extension_of
from ..compat import private
from ..compat.schemas import SCHEMA, schema_tenant
from ..model.tenants import INHERITED, TENANT, ambient_tenant, inherited_tenant, key_text, tenant_id
from ..model.text import duration_of, seconds, whole_number
from ..tasks.attempt import is_concluding
from ..tasks.base import MAX_RETRIES, AbortableTask
from .backlog import DEFERRED, JOB, on_behalf_of_task
from .batches import current_batch
from .capture import Capture
from .precedents import is_repeatable, shape_of

_POSITIONAL = ("countdown", "eta", "task_id", "producer", "connection", "router", "result_cls", "expires")


def _add_reprs(args: Any, kwargs: Any, options: dict[str, Any]) -> None:
    """For a few numbers and names, Python's repr is Celery's, at a tenth of the cost."""
    if not kwargs:
        options.setdefault("kwargsrepr", "{}")
    elif type(kwargs) is dict and len(kwargs) < 6 and all(map(_is_simple, (*kwargs, *kwargs.values()))):
        options.setdefault("kwargsrepr", repr(kwargs))
    if type(args) in (tuple, list) and len(args) < 8 and all(map(_is_simple, args)):
        options.setdefault("argsrepr", repr(args))


def _is_simple(value: object) -> bool:
    if type(value) is str:
        return len(value) < 64 and value.isprintable() and "'" not in value and "\\" not in value
    return value is None or type(value) is bool or (type(value) is int and value.bit_length() < 64)


def _read_durations(options: dict[str, Any]) -> None:
    countdown, expires = options.get("countdown"), options.get("expires")
    if isinstance(countdown, (str, timedelta)):
        options["countdown"] = seconds("countdown", countdown)
    # Other text is a date, which Celery reads.
    if isinstance(expires, (str, timedelta)) and (lifetime := duration_of(expires)) is not None:
        options["expires"] = lifetime


def inheriting(signature: Any, tenant: str | bool) -> Any:
    """A signature that will run under ``tenant`` unless it has one. The caller's may be reused, so it is copied."""
    options = signature.get("options") or {}
    return signature if INHERITED in options else {**signature, "options": {**options, INHERITED: tenant}}


def assign_tenant(task: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> str | None:
    """Moves the call's tenant into its headers, and passes it on to the tasks that follow this one."""
    headers = options.get("headers") or {}
    inherited = options.pop(INHERITED, None)
    # As a stamp it has to stay in the options, and it may be a list.
    is_stamp = TENANT in (options.get("stamped_headers") or ())
    named = key_text(options.get(TENANT)) if is_stamp else options.pop(TENANT, None)
    if options.get("retries"):
        # A retry's headers are those of the attempt before it, whose arguments may have been different.
        inherited = headers.get(TENANT) or headers.get(INHERITED) or ""
    elif named is None:
        named = headers.get(TENANT)
    named = None if named is None else tenant_id(named)
    inherited = inherited or None if isinstance(inherited, str) else inherited_tenant()
    if SCHEMA in headers:
        inherited = schema_tenant(headers, inherited)
    tenant = (
        task._tenancy.tenant(args, kwargs, named, inherited) if isinstance(task, AbortableTask) else named or inherited
    )
    if tenant is None:
        return None
    # Only a worker knows the tenant_key of a task that is not registered here.
    own: dict[str, Any] = {TENANT if task or named else INHERITED: str(tenant)}
    if isinstance(nested := headers.get("headers"), dict):
        # Sentry puts a copy of the headers here, which Celery then takes for the request's.
        own["headers"] = {**nested, **own}
    options["headers"] = {**headers, **own}
    for later in ("chain", "link", "link_error"):
        if options.get(later):
            # A chain that inherited nothing says so with False, and each link then follows the one before it.
            heritage = (inherited_tenant() or False) if later == "chain" else inherited or tenant
            signatures = [options[later]] if isinstance(options[later], Mapping) else maybe_list(options[later])
            options[later] = [inheriting(signature, heritage and str(heritage)) for signature in signatures]
    return tenant


def around_send_task(original: Callable[..., Any]) -> Callable[..., Any]:
    def send_task(app: Any, /, name: str, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any) -> Any:
        if rest:
            options.update(zip(_POSITIONAL, rest, strict=False))
        extension = extension_of(app)
        if not app.finalized and app.autofinalize and extension.in_use:
            app.finalize()
        if not (extension.in_use or ambient_tenant.get() or options.get(INHERITED) or key_text(options.get(TENANT))):
            return original(app, name, args, kwargs, **options)
        task = options.get("task_type") or private.registered_task(app, name)
        ours = isinstance(task, AbortableTask)
        if ours and options.get("headers"):
            options["headers"] = {key: value for key, value in options["headers"].items() if key not in (JOB, DEFERRED)}
        tenant = assign_tenant(task, args or (), kwargs or {}, options)
        guard, pending = options.pop(GUARD, None), options.pop(CHECK_ONLY, None)
        is_plain = ours and name == task.name and guard is None and pending is None and not task._tenancy.key_rule
        shape = shape_of(app, options) if is_plain and not (current_batch.get() or on_behalf_of_task.get()) else None
        if shape and (precedent := task._tenancy.precedent) and precedent.shape == shape:
            _add_reprs(args or (), kwargs, options)
            return precedent.follow(extension.backlog, task, tenant, args, kwargs, options)
        if ours:
            if options.get("max_retries") is not None:
                most = whole_number("max_retries", options.pop("max_retries"), least=0)
                options["headers"] = {**(options.get("headers") or {}), MAX_RETRIES: most}
            if "countdown" in options or options.get("expires") is not None:
                _read_durations(options)
            _add_reprs(args or (), kwargs, options)
        if not (current_batch.get() or ((ours or is_concluding()) and extension.is_own_broker(options))):
            return original(app, name, args, kwargs, **options) if pending is None else None

        capture = Capture(extension, task if ours else None, tenant, guard, options)
        if pending is not None:
            capture.check_only(name, args or (), kwargs or {}, options, pending)
            return None
        if capture.may_merge and (result := capture.shortcut(args or (), kwargs or {}, options)):
            return result
        capture.shape = shape if shape and is_repeatable(original, app, shape) else None
        options["router"] = options["producer"] = capture
        try:
            result = original(app, name, args, kwargs, **options)
        finally:
            capture.release()
        return capture.result_of(result) if capture.job else result

    return send_task
