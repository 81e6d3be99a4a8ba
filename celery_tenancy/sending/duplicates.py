"""Giving a duplicate's sender the result of the task that survived."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from celery.result import ResultSet
from kombu.exceptions import OperationalError

from ..app.extension import extension_of
from ..compat.shared_results import Polling, sharing
from ..model.plans import Plan
from ..store.backlog import unchanged_survivor

#: A send with any of these takes the full path, which checks them and heeds them.
_NOT_PLAIN = ("countdown", "eta", "expires", "priority", "task_id")


def known_duplicate(
    app: Any, plan: Plan, args: Any, kwargs: Any, tenant: str | None, options: Mapping[str, Any]
) -> Any:
    """The survivor's result, if Redis can tell without the message. Making that is most of what a send costs."""
    if app.current_worker_task or any(map(options.get, _NOT_PLAIN)):
        return None
    key = plan.key(args, kwargs, tenant or "", may_merge=True, errbacks=options.get("link_error"))
    if not key or key["keeps_last"]:
        return None
    # Bad arguments are refused as in any send.
    plan.groups(args, kwargs, tenant)
    plan.costs(args, kwargs)
    try:
        survivor_id = unchanged_survivor(extension_of(app).store, key)
    except OperationalError:
        # The full send has the caller's retry policy, and raises if Redis stays away.
        return None
    if not survivor_id:
        return None
    result = app.AsyncResult(survivor_id, backend=sharing(app.backend))
    result.ignored, result.duplicate = bool(options.get("ignore_result")), True
    return result


def survivor_result(dropped: Any, survivor_id: str) -> Any:
    dropped.backend.remove_pending_result(dropped)
    result = dropped.app.AsyncResult(survivor_id, backend=sharing(dropped.backend), parent=dropped.parent)
    result.ignored, result.duplicate = dropped.ignored, True
    running = dropped.app.current_worker_task
    if running and dropped in (children := running.request.children):
        children[children.index(dropped)] = result
    return result


def with_survivors(result: Any, survivors: Mapping[str, str]) -> Any:
    """``survivors`` are by the ids of their duplicates."""
    if not isinstance(result, ResultSet):
        return survivor_result(result, survivors[result.id]) if result.id in survivors else result
    # In place, since a running task's trail has this object.
    members = [with_survivors(member, survivors) for member in result.results or ()]
    ResultSet.__init__(result, members, app=result.app)
    polling = next((member.backend for member in members if isinstance(member.backend, Polling)), None)
    if polling:
        result.iter_native = partial(polling.iter_native, result)  # type: ignore[method-assign]
    if polling or len({member.id for member in members}) < len(members):
        # Celery's native join fills only the last place of an id.
        result.join_native = result.join  # type: ignore[assignment, method-assign]
    return result
