"""The routes that show something."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from flask import Blueprint, redirect, render_template, request, url_for
from werkzeug.exceptions import NotFound

from ..model.history import FailedTask, Page, Usage
from ..model.settings import OVERRIDABLE
from ..model.text import choose, whole_number
from .charts import PERIODS, Activity
from .inputs import FAILURE_FILTERS, SCOPE, given, needed
from .visitor import NO_SUCH_TASK, visitor

pages = Blueprint("pages", __name__)

ROWS, FEW, LOGGED = 50, 8, 200
#: Seconds between a view's updates. One that has Redis scan is updated less often.
OFTEN, SELDOM = 5, 30


def _show(template: str, *, scans: bool = False, **values: Any) -> str:
    return render_template(f"{template}.html", refresh=SELDOM if scans else OFTEN, **values)


@pages.get("/")
def overview() -> Any:
    who = visitor()
    if not who.is_operator:
        return redirect(url_for(".tenant", id=who.own_tenant))
    fleet, name = who.fleet, choose("period", request.args.get("period", "hour"), PERIODS)
    period = PERIODS[name]
    rows = fleet.activity(period.since, by=period.by)
    return _show(
        "overview",
        period=name,
        activity=Activity(rows, period, fleet.now(), [tier.name for tier in fleet.tiers()]),
        shares=fleet.shares(FEW),
        longest=fleet.longest_waiting(FEW),
        queues=fleet.queues(),
        workers=fleet.workers(),
        findings=who.doctor(),
    )


@pages.get("/tenants")
def tenants() -> str:
    fleet, search, after = visitor().fleet, given("q").get("q"), given("after").get("after")
    if search:
        found = fleet.search_tenants(search, limit=ROWS, after=after)
    else:
        offset = whole_number("after", after or 0, least=0)
        listed = fleet.tenants(ROWS, offset)
        found = Page(listed, str(offset + ROWS) if len(listed) == ROWS else None)
    return _show("tenants", scans=bool(search), tenants=found, search=search)


@dataclass
class Day:
    runs: int = 0
    failures: int = 0
    seconds: float = 0
    costs: Counter[str] = field(default_factory=Counter)


def _by_day(rows: list[Usage]) -> dict[date, Day]:
    days: dict[date, Day] = {}
    for row in reversed(rows):
        day = days.setdefault(row.day, Day())
        day.runs += row.runs
        day.failures += row.failures
        day.seconds += row.seconds
        day.costs.update(row.costs)
    return days


@pages.get("/tenant")
def tenant() -> str:
    who = visitor()
    info = who.tenant(needed("id"))
    return _show(
        "tenant",
        tenant=info,
        levels=who.levels(info.id),
        tasks=(info.waiting and who.tasks(tenant=info.id, state="PENDING", limit=FEW))
        or who.tasks(tenant=info.id, limit=FEW),
        groups=who.failure_groups(tenant=info.id),
        days=_by_day(who.usage(info.id)),
        tiers=who.fleet.tiers() if who.is_operator else [],
        pauses=[each for each in who.fleet.pauses() if each.tenant == info.id] if who.is_operator else [],
        fields=OVERRIDABLE,
    )


@pages.get("/tasks")
def tasks() -> str:
    filters = given(*SCOPE, "state", "q")
    found = visitor().tasks(**given(*SCOPE, "state", "after"), contains=filters.get("q"), limit=ROWS)
    # One page of a search looks at only some of the tasks, but a whole id is found wherever it is.
    exact = visitor().status(filters["q"]) if "q" in filters else None
    scans = "q" in filters or filters.get("state") == "SCHEDULED_FOR_RETRY"
    return _show("tasks", scans=scans, tasks=found, filters=filters, exact=exact)


@pages.get("/task")
def task() -> str:
    """Senders may choose ids, so a ``tenant`` or the reference of a ``failure`` says which of several is meant."""
    who, task_id, tenant = visitor(), needed("id"), given("tenant").get("tenant")
    if chosen := request.args.get("failure"):
        live, status, failure, failures = None, None, who.failure(chosen), Page[FailedTask]()
    else:
        failures = who.failed(tenant=tenant, task_id=task_id, limit=FEW)
        live = next((each for each in who.tasks_with_id(task_id) if tenant in (None, each.tenant)), None)
        status = live or who.status(task_id)
        if status and tenant not in (None, status.tenant):
            status = None
        failure = next((each for each in failures if not status or each.tenant == status.tenant), None)
    if not (status or failure):
        raise NotFound(NO_SUCH_TASK)
    others = Page((each for each in failures if each != failure), failures.next)
    return _show(
        "task", task=status or failure, status=status, live=live, failure=failure, others=others, now=who.now()
    )


@pages.get("/failures")
def failures() -> str:
    who, filters = visitor(), given(*FAILURE_FILTERS)
    groups = [each for each in who.failure_groups(**given(*SCOPE)) if filters.get("error") in (None, each.error)]
    found = who.failed(**filters, **given("after"), limit=ROWS // 2) if groups else Page()
    scans = bool(filters.keys() - {"tenant", "since"})
    return _show("failures", scans=scans, groups=groups[:ROWS], failures=found, filters=filters)


@pages.get("/queues")
def queues() -> str:
    fleet = visitor().fleet
    return _show(
        "queues", queues=fleet.queues(), workers=fleet.workers(), pauses=fleet.pauses(), upgrading=fleet.is_upgrading()
    )


@pages.get("/limits")
def limits() -> str:
    who = visitor()
    return _show("limits", limits=who.limits(), levels=who.fleet.levels(), tiers=who.fleet.tiers())


@pages.get("/slots")
def slots() -> str:
    return _show("slots", slots=visitor().slots())


@pages.get("/log")
def log() -> str:
    filters = given("tenant")
    return _show("log", actions=visitor().actions(LOGGED, filters.get("tenant")), filters=filters, most=LOGGED)
