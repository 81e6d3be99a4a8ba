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


def send_on_commit(task: Any, args: Any, kwargs: Any, rest: Sequence[Any], options: dict[str, Any]) -> None:
    transaction = import_module("django.db.transaction")
    inherited = options.setdefault(INHERITED, inherited_tenant() or "")
    if schemas.is_in_use():
        options["headers"] = schemas.with_schema(options.get("headers"))
        inherited = schemas.schema_tenant(options["headers"], inherited)
    named = key_text(options.get(TENANT, (options.get("headers") or {}).get(TENANT)))
    tenant = task._tenancy.tenant(args or (), kwargs or {}, named, inherited or None)
    others = _waiting.setdefault((id(transaction.get_connection()), tenant), WeakSet())
    extension_of(task.app).check_send(task, args, kwargs, options, len(others))

    send = partial(task.apply_async, args, kwargs, *rest, **{**options, GUARD: False})
    vars(send)["others"] = others
    others.add(send)
    transaction.on_commit(send)
