"""The tenant on log records."""

from __future__ import annotations

import contextlib
import logging

from ..model.errors import InvalidTenant
from ..model.tenants import inherited_tenant
from ..model.text import printable


class TenantLogFilter(logging.Filter):
    """Gives each record a ``tenant``: the current tenant's id, or ``default``. Add it to a handler."""

    def __init__(self, default: str | None = None) -> None:
        super().__init__()
        self.default = default

    def filter(self, record: logging.LogRecord) -> bool:
        if not hasattr(record, "tenant"):
            record.tenant = self.default
            # A plain task may carry any header, and that must not make its logging raise.
            with contextlib.suppress(InvalidTenant):
                if tenant := inherited_tenant():
                    record.tenant = printable(tenant)
        return True
