"""The work that an operator's command reaches."""

from __future__ import annotations

from typing import NamedTuple


class Scope(NamedTuple):
    """Any mix of a tenant, a queue and a task. None stands for any."""

    tenant: str | None = None
    queue: str | None = None
    task: str | None = None

    @property
    def id(self) -> str:
        """As ``lib/controls.lua`` spells it."""
        return f"scope:{self.queue or ''}\0{self.task or ''}\0{self.tenant or ''}"

    @classmethod
    def from_id(cls, text: str) -> Scope:
        queue, task, tenant = text.removeprefix("scope:").split("\0", 2)
        return cls(tenant or None, queue or None, task or None)

    @property
    def filters(self) -> dict[str, str]:
        return {kind: name for kind, name in zip(self._fields, self, strict=True) if name is not None}

    def contains(self, other: Scope) -> bool:
        return self.filters.items() <= other.filters.items()

    def __str__(self) -> str:
        return ", ".join(f"{kind} {name!r}" for kind, name in self.filters.items())
