"""``Tenancy`` as one visitor may use it. All that a single tenant sees, or that has arguments, comes from here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from flask import g
from werkzeug import exceptions as http

from ..model.errors import NotFound
from ..model.history import Action, FailedTask, FailureGroup, Page, TaskInfo, Usage
from ..model.pressure import LimitLevel
from ..model.reports import Finding, LimitInfo, SlotInfo, TaskStatus, TenantInfo
from ..model.tenants import tenant_id
from ..surfaces.tenancy import Tenancy
from .access import ALL_TENANTS, Access

T = TypeVar("T")
Record = TypeVar("Record", TaskInfo, TaskStatus, FailedTask)
Private = TypeVar("Private", TaskInfo, TaskStatus, FailedTask, LimitInfo, LimitLevel)

PRIVATE_FIELDS = ("argsrepr", "kwargsrepr", "error_text", "traceback")
#: In the place of a limit's group, which is made from arguments.
HIDDEN = "hidden"
NO_SUCH_TASK = "No such task is known. It may have ended a while ago, or have been replayed or discarded."


class Visitor:
    def __init__(self, app: Any, access: Access) -> None:
        self.access = access
        #: None for somebody who sees every tenant.
        self.own_tenant = None if access.tenant is ALL_TENANTS else tenant_id(access.tenant)
        self.is_operator = self.own_tenant is None
        self.may_steer = access.write and self.is_operator
        self._tenancy = Tenancy(app, user=str(access.user))

    @property
    def fleet(self) -> Tenancy:
        """For what is about more than one tenant."""
        if not self.is_operator:
            raise http.Forbidden("This is only for operators.")
        return self._tenancy

    def pin(self, tenant: str | None) -> str | None:
        """The tenant that a request is held to."""
        if not self.is_operator and tenant not in (None, self.own_tenant):
            raise http.NotFound("You can see only your own tenant.")
        return self.own_tenant or tenant

    def within(self, method: Callable[..., T], nothing: T, tenant: str | None = None, **filters: Any) -> T:
        """Calls a method of ``Tenancy`` whose first argument is a tenant."""
        try:
            return method(self._tenancy, self.pin(tenant), **filters)
        except NotFound:
            if self.is_operator:
                raise
            # The error would tell which queues and tasks exist, and those may be named for other tenants.
            return nothing

    def _redacted(self, record: Private) -> Private:
        hidden: dict[str, Any] = {name: None for name in PRIVATE_FIELDS if hasattr(record, name)}
        if getattr(record, "group", None):
            hidden["group"] = HIDDEN
        return record if self.access.arguments else replace(record, **hidden)

    def _if_visible(self, record: Record | None) -> Record | None:
        return self._redacted(record) if record and self.own_tenant in (None, record.tenant) else None

    def now(self) -> datetime:
        return self._tenancy.now()

    # Tenants

    def tenant(self, tenant: str) -> TenantInfo:
        return self._tenancy.tenant(self.pin(tenant) or tenant)

    def levels(self, tenant: str) -> list[LimitLevel]:
        """How full a shared limit is would tell what other tenants do."""
        return [self._redacted(each) for each in self._tenancy.levels(self.pin(tenant)) if each.own or self.is_operator]

    def usage(self, tenant: str) -> list[Usage]:
        return self._tenancy.usage(self.pin(tenant))

    # What names the groups of limits

    def limits(self) -> list[LimitInfo]:
        return [self._redacted(each) for each in self.fleet.limits()]

    def actions(self, limit: int, tenant: str | None) -> list[Action]:
        return [
            replace(each, details={**each.details, "group": HIDDEN})
            if "group" in each.details and not self.access.arguments
            else each
            for each in self.fleet.actions(limit, tenant=tenant)
        ]

    # Tasks and failures

    def tasks(self, **filters: Any) -> Page[TaskInfo]:
        page = self.within(Tenancy.tasks, Page[TaskInfo](), search_arguments=self.access.arguments, **filters)
        return Page(map(self._redacted, page), page.next)

    def failed(self, **filters: Any) -> Page[FailedTask]:
        page = self.within(Tenancy.failed, Page[FailedTask](), **filters)
        return Page(map(self._redacted, page), page.next)

    def failure_groups(self, **filters: Any) -> list[FailureGroup]:
        return self.within(Tenancy.failure_groups, list[FailureGroup](), **filters)

    def tasks_with_id(self, task_id: str) -> list[TaskInfo]:
        return list(filter(None, map(self._if_visible, self._tenancy.tasks_with_id(task_id))))

    def status(self, task_id: str) -> TaskStatus | None:
        return self._if_visible(self._tenancy.status(task_id))

    def failure(self, task_id: str) -> FailedTask | None:
        return self._if_visible(self._tenancy.failure(task_id, tenant=self.own_tenant))

    def apply(self, method: Callable[..., int], names: list[str], tenant: str | None, *, dry_run: bool) -> int:
        """Calls a method of ``Tenancy`` that acts on some tasks or failures."""
        return method(self._tenancy, names, tenant=self.pin(tenant), dry_run=dry_run)

    # What quotes the errors of slot processors

    def slots(self) -> list[SlotInfo]:
        infos = self.fleet.slots()
        if self.access.arguments:
            return infos
        return [
            replace(
                info,
                failed=[replace(each, error="") for each in info.failed],
                retrying=[replace(each, error="") for each in info.retrying],
            )
            for info in infos
        ]

    def doctor(self) -> list[Finding]:
        return self.fleet.doctor(error_texts=self.access.arguments)


def visitor() -> Visitor:
    found: Visitor = g.visitor
    return found
