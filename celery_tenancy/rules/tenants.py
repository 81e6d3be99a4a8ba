"""Tenant ids."""

from __future__ import annotations

from uuid import UUID

from .errors import InvalidTenant
from .text import brief

TenantId = str | int | UUID

LONGEST_ID = 256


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
