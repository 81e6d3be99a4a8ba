"""From a Celery message to the job that stands for it in the store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from celery.utils.time import maybe_make_aware
from kombu.utils.functional import maybe_list

from ..rules.errors import InvalidTask
from ..rules.tenants import is_encodable
from ..rules.text import brief
from ..store.backlog import Job, LaneSpec, stamp_mark
from .tasks import AbortableTask

#: The header that ties a message in the broker to its job.
JOB = "tenancy_job"
#: The header for a priority, since kombu stamps a missing one as 0, which is the highest.
PRIORITY = "tenancy_priority"
#: The header of a message that a limit sent back. It holds the eta that the sender gave, or "".
DEFERRED = "tenancy_deferred"

DEFAULT_PRIORITY, LOWEST_PRIORITY = 5, 9
LONGEST_TASK_ID = 1024


def timestamp(what: str, moment: Any) -> float | None:
    if moment is None:
        return None
    try:
        return maybe_make_aware(datetime.fromisoformat(moment.replace("Z", "+00:00"))).timestamp()
    except (AttributeError, OverflowError, ValueError) as error:
        raise InvalidTask(f"{what} is not a date and time: {brief(moment)}") from error


def checked_priority(priority: Any) -> int:
    if priority is None:
        return DEFAULT_PRIORITY
    if str(priority) not in [str(each) for each in range(LOWEST_PRIORITY + 1)]:
        raise InvalidTask(
            f"priority must be a whole number from 0 (first) to {LOWEST_PRIORITY}, not {brief(priority)}."
        )
    return int(priority)


def stamp_marks(stamps: Mapping[str, Any]) -> list[str]:
    return [stamp_mark(header, value) for header, values in stamps.items() for value in maybe_list(values) or ()]


def lane_of(
    task: AbortableTask,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tenant: str | None,
    *,
    queue: str,
    routable: bool = False,
    priority: int = DEFAULT_PRIORITY,
    resolve: bool = True,
) -> tuple[LaneSpec, list[float]]:
    """The lane of one call, and its costs."""
    plan = task.plan
    groups = plan.groups(args, kwargs, tenant) if plan.grouped else False
    costs = plan.costs(args, kwargs) if plan.priced else []
    owner = str(tenant) if tenant and task.belongs_to_tenant else ""
    tier = task.tenancy.resolve_tier(owner) if owner and resolve else None
    return LaneSpec(task.name, owner, tier or False, queue, routable, priority, plan.shape or False, groups), costs


def job_of(task: AbortableTask, headers: Mapping[str, Any], lane: LaneSpec, costs: list[float]) -> Job:
    task_id, stamps = str(headers["id"]), headers.get("stamps")
    if len(task_id) > LONGEST_TASK_ID or not is_encodable(task_id):
        raise InvalidTask(f"A task's id must be text of at most {LONGEST_TASK_ID} characters, not {brief(task_id)}")
    return Job(
        lane,
        task_id,
        task.max_deliveries,
        costs,
        stamp_marks(stamps) if stamps else [],
        bool(headers.get("retries")),
        timestamp("eta", headers.get("eta")),
        timestamp("expires", headers.get("expires")),
    )
