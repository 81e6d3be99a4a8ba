"""Giving a duplicate's sender the result of the task that survived."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from celery.result import ResultSet

from ..compat.shared_results import Polling, sharing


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
