"""The tenant on Celery's task events."""

from __future__ import annotations

from typing import Any


class TenantEvents:
    """Stands in for an event dispatcher, and adds ``tenant`` to the events of one task."""

    def __init__(self, dispatcher: Any, tenant: str | None) -> None:
        self._dispatcher, self._tenant = dispatcher, str(tenant) if tenant else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dispatcher, name)

    def send(self, kind: str, /, **fields: Any) -> Any:
        return self._dispatcher.send(kind, **{"tenant": self._tenant, **fields})

    def publish(self, kind: str, fields: dict[str, Any], /, *args: Any, **options: Any) -> Any:
        return self._dispatcher.publish(kind, {"tenant": self._tenant, **fields}, *args, **options)
