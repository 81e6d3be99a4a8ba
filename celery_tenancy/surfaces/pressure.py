"""The part of ``Tenancy`` that says who floods, who waits, and which limits are full."""

from __future__ import annotations

from ..model.history import Page
from ..model.pressure import LimitLevel, TenantShare, shares_of
from ..model.reports import TenantInfo
from ..model.settings import Tier
from ..model.tenants import TenantId, tenant_id
from ..store import pressure, reports
from ..tasks.base import own_tasks
from .operator import Operator, page_size


class Pressure(Operator):
    def tiers(self) -> list[Tier]:
        """The tiers in this app's settings."""
        return list(self._extension.settings.tiers.values())

    def search_tenants(self, contains: str, *, limit: int = 50, after: str | None = None) -> Page[TenantInfo]:
        """Tenants with work, a set tier or an override whose id has this text. Go on while the page has a ``next``."""
        ids, following = pressure.search_tenants(self._store, tenant_id(contains, "contains"), page_size(limit), after)
        return Page(reports.tenants(self._store, list(dict.fromkeys(ids))), following)

    def shares(self, limit: int = 10) -> list[TenantShare]:
        """The busiest tenants, each with its part of the worker time that they used, and the part that is fair."""
        return shares_of(reports.busiest_tenants(self._store, page_size(limit), 0))

    def longest_waiting(self, limit: int = 10) -> list[TenantInfo]:
        """The tenants whose oldest task has waited longest."""
        infos = reports.tenants(self._store, pressure.longest_waiting(self._store, page_size(limit)))
        return sorted((info for info in infos if info.waiting), key=lambda info: -info.oldest_wait)

    def levels(self, tenant: TenantId | None = None) -> list[LimitLevel]:
        """How full the limits of a tenant and its tasks are. Without a tenant, the limits that have no ``by``."""
        if tenant is not None:
            return list(pressure.levels(self._store, tenant_id(tenant), {}))
        uses = (use for task in own_tasks(self.app).values() for use in task._tenancy.uses)
        declared = {use.name: use.limit.allowance for use in uses if not use.by}
        return sorted(pressure.levels(self._store, None, declared), key=lambda level: level.name)
