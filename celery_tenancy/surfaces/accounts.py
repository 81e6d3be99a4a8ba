"""The part of ``Tenancy`` that adds up the past: usage and timings."""

from __future__ import annotations

from datetime import date, datetime, timezone

from ..model.errors import ConfigurationError
from ..model.history import Timings, Usage
from ..model.tenants import TenantId, tenant_id
from ..model.text import Duration, choose, point_in_time, seconds
from ..store import history, reports
from .operator import Operator

DAY = 86400


class Accounts(Operator):
    def _days(self, since: Duration | str | date | None) -> range:
        now = reports.now(self._store) / 1000
        # Another process may keep usage for longer than this one's settings say.
        earliest = now - max(self._extension.settings.usage_ttl, 400 * DAY if since else 0) - DAY
        if since is not None:
            earliest = max(earliest, point_in_time("since", since, now))
        return range(int(earliest // DAY), int(now // DAY) + 1)

    def usage(self, tenant: TenantId | None = None, *, since: Duration | str | date | None = None) -> list[Usage]:
        """A row for each tenant, task and UTC day, from the whole of the day that ``since`` falls in."""
        rows = history.usage(self._store, self._days(since), None if tenant is None else tenant_id(tenant))
        return sorted(rows, key=lambda row: (row.day, row.tenant or "", row.task))

    def now(self) -> datetime:
        """The time by Redis's clock, which is the clock of every report."""
        return datetime.fromtimestamp(reports.now(self._store) / 1000, timezone.utc)

    def timings(self) -> list[Timings]:
        """How long tasks have waited and run, for each queue and tier, over all time."""
        return history.timings(self._store)

    def activity(self, since: Duration | str = "1h", *, by: str = "minute") -> list[Timings]:
        """``timings`` for each minute or hour in which something ran, the oldest first. A day of them is kept."""
        step, span = choose("by", by, history.STEPS), seconds("since", since)
        if span > DAY:
            raise ConfigurationError("since must be at most a day, which is all that is kept.")
        now, length = reports.now(self._store) / 1000, history.STEPS[step]
        return history.activity(self._store, step, range(int((now - span) // length) + 1, int(now // length) + 1))
