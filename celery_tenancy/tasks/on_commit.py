"""Sending a task when Django's transaction commits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from ..app.extension import GUARD, extension_of
from ..compat import schemas
from ..model.tenants import INHERITED, TENANT, inherited_tenant, key_text

# The sends that wait for a commit, by connection and tenant. Only Django holds them, so a rollback forgets them too.
_waiting: WeakValueDictionary[tuple[int, str | None], WeakSet[Any]] = WeakValueDictionary()


def _merging_key(task: Any, args: Any, kwargs: Any, tenant: str | None, options: dict[str, Any]) -> str | None:
    """Sends that share it become one task at the commit, and so spend one guard."""
    may_merge = not any(map(options.get, ("chain", "chord", "link", "task_id")))
    key = task._tenancy.key(args, kwargs, tenant or "", may_merge=may_merge, errbacks=options.get("link_error"))
    return str(key["id"]) if key and "merges" in key else None


def send_on_commit(task: Any, args: Any, kwargs: Any, rest: Sequence[Any], options: dict[str, Any]) -> None:
    transaction = import_module("django.db.transaction")
    inherited = options.setdefault(INHERITED, inherited_tenant() or "")
    if schemas.is_in_use():
        options["headers"] = schemas.with_schema(options.get("headers"))
        inherited = schemas.schema_tenant(options["headers"], inherited)
    named = key_text(options.get(TENANT, (options.get("headers") or {}).get(TENANT)))
    tenant = task._tenancy.tenant(args or (), kwargs or {}, named, inherited or None)
    others = _waiting.setdefault((id(transaction.get_connection()), tenant), WeakSet())
    key = _merging_key(task, args or (), kwargs or {}, tenant, options)
    is_duplicate = key is not None and any(vars(other)["key"] == key for other in others)
    checked = {**options, GUARD: False} if is_duplicate else options
    extension_of(task.app).check_send(task, args, kwargs, checked, len(others))

    send = partial(task.apply_async, args, kwargs, *rest, **{**options, GUARD: False})
    if not is_duplicate:
        vars(send).update(others=others, key=key)
        others.add(send)
    transaction.on_commit(send)
