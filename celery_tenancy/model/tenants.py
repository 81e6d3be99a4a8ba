"""Tenant ids, and the tenant that the calling code runs under."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from celery import current_task

from .errors import InvalidTenant
from .text import brief

TenantId = str | int | UUID

LONGEST_ID = 256

#: The header, and the option, that name a message's tenant.
TENANT = "tenant"
#: The header, and the option, for a tenant that gives way to ``tenant_key``. The empty id means "none",
#: and False "that of the task which sends this one".
INHERITED = "inherited_tenant"

#: None until something sets it; the empty string where it is known that there is no tenant.
ambient_tenant: ContextVar[str | None] = ContextVar("ambient_tenant", default=None)


class Tenant(str):
    """A tenant's id, with its ``tier`` where that is known. It can be used wherever the id can."""

    tier: str | None

    def __new__(cls, id: str, tier: str | None = None) -> Tenant:  # noqa: A002
        tenant = super().__new__(cls, id)
        tenant.tier = tier
        return tenant

    @property
    def id(self) -> str:
        return str.__str__(self)


class LocalTenant(Tenant):
    """The tenant of a call or an eager run. Its tier is asked for only if something reads it."""

    _ask: Callable[[str], str | None]

    def __new__(cls, id: str, ask: Callable[[str], str | None]) -> LocalTenant:  # noqa: A002
        tenant = str.__new__(cls, id)
        tenant._ask = ask
        return tenant

    def __getattr__(self, name: str) -> str | None:
        if name != "tier":
            raise AttributeError(name)
        self.tier = self._ask(self.id)
        return self.tier

    def __reduce__(self) -> tuple[Any, ...]:
        return Tenant, (self.id, self.tier)


def key_text(value: object) -> str | None:
    """The one spelling of a text, an integer or a UUID; None for anything else."""
    if isinstance(value, str):
        return value if type(value) is str else str.__str__(value)
    if isinstance(value, int) and not isinstance(value, bool) and value.bit_length() < 4096:
        return int.__repr__(value)
    return str(value) if isinstance(value, UUID) else None


def is_encodable(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


def tenant_id(value: object, source: str = "The tenant id") -> str:
    text = key_text(value)
    if text is None:
        raise InvalidTenant(f"{source} must be text, an integer or a UUID, not {type(value).__name__} {brief(value)}.")
    if len(text) > LONGEST_ID:
        raise InvalidTenant(f"{source} is {len(text)} characters long; the limit is {LONGEST_ID}: {brief(text)}")
    if not text or text.isspace():
        raise InvalidTenant(f"{source} is empty: {text!r}")
    if not is_encodable(text):
        raise InvalidTenant(f"{source} is not valid Unicode text: {brief(text)}")
    return text


def carried_tenant(headers: Mapping[str, Any] | None) -> Any:
    return headers and (headers.get(TENANT) or headers.get(INHERITED))


def inherited_tenant() -> str | None:
    """The context's tenant, else that of the running task, which may be a plain one."""
    tenant = ambient_tenant.get()
    if tenant is None and current_task:
        # Sentry makes `headers` a copy from before the tenant was added. Each header is also a field of the request.
        request = current_task.request
        carried = carried_tenant(request.headers) or carried_tenant(vars(request))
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
