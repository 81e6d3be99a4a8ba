"""The tenant and the attempt that the calling code runs under."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from celery import current_task

from ..rules.tenants import Tenant, TenantId, tenant_id

if TYPE_CHECKING:
    from .attempts import Attempt

#: The header, and the option, that name a message's tenant.
TENANT = "tenant"
#: The header, and the option, for a tenant that gives way to ``tenant_key``. The empty id means "none",
#: and False "that of the task which sends this one".
INHERITED = "inherited_tenant"

#: None until something sets it; the empty string where it is known that there is no tenant.
ambient_tenant: ContextVar[str | None] = ContextVar("ambient_tenant", default=None)
current_attempt: ContextVar[Attempt | None] = ContextVar("current_attempt", default=None)


def carried_tenant(headers: Mapping[str, Any] | None) -> Any:
    return headers and (headers.get(TENANT) or headers.get(INHERITED))


def inherited_tenant() -> str | None:
    """The context's tenant, else that of the running task, which may be a plain one."""
    tenant = ambient_tenant.get()
    if tenant is None and current_task:
        carried = carried_tenant(current_task.request.headers)
        return tenant_id(carried) if carried else None
    return tenant or None


def current_tenant() -> Tenant | None:
    """The tenant of the innermost ``tenant_context`` or running task."""
    tenant = inherited_tenant()
    return tenant if tenant is None or isinstance(tenant, Tenant) else Tenant(tenant)


@contextmanager
def tenant_context(tenant: TenantId | None) -> Iterator[Tenant | None]:
    """Tasks sent inside belong to ``tenant``, unless they name their own. None stands for no tenant."""
    entered = None if tenant is None else Tenant(tenant_id(tenant, "tenant_context's tenant"))
    token = ambient_tenant.set(entered or "")
    try:
        yield entered
    finally:
        ambient_tenant.reset(token)
