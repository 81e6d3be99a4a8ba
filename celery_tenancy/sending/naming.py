"""Naming a call's tenant, and passing it on to the tasks that follow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kombu.utils.functional import maybe_list

from ..compat.schemas import SCHEMA, schema_tenant
from ..model.tenants import INHERITED, TENANT, inherited_tenant, key_text, tenant_id
from ..tasks.base import AbortableTask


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
