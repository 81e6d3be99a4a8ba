"""tenant-schemas-celery, which runs each task in the PostgreSQL schema that it was sent from."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from celery import current_task
from kombu.utils.imports import symbol_by_name

from ..model.tenants import tenant_id

#: Its header.
SCHEMA = "_schema_name"


def is_in_use() -> bool:
    """Importing its app class connects its signal receivers, for every app of the process."""
    return "tenant_schemas_celery.app" in sys.modules


def add_base(task_class: type) -> None:
    """Its receivers switch schemas through methods of its own base class, and leave other tasks in the public one."""
    if is_in_use():
        base = symbol_by_name("tenant_schemas_celery.task:TenantTask")
        if not issubclass(task_class, base):
            task_class.__bases__ = (*task_class.__bases__, base)


def with_schema(headers: Mapping[str, Any] | None) -> dict[str, Any]:
    """The headers, with the schema that is in force now."""
    return dict(symbol_by_name("tenant_schemas_celery.task:headers_with_schema")(headers))


def schema_tenant(headers: Mapping[str, Any], inherited: str | None) -> str | None:
    """The schema is the tenant, unless there is one that did not itself come from the sending task's schema."""
    if not is_in_use() or (inherited and inherited != (current_task and current_task.request.get(SCHEMA))):
        return inherited
    schema = headers[SCHEMA]
    if schema in (inherited, symbol_by_name("django_tenants.utils:get_public_schema_name")()):
        return inherited
    return tenant_id(schema, "The schema's name")
