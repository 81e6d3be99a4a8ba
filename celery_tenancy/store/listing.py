"""Listing and searching the jobs that wait, are scheduled or run."""

from __future__ import annotations

import base64
import bisect
import itertools
import re
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from typing import Any

from ..model.errors import ConfigurationError
from ..model.history import Page, TaskInfo
from ..model.reports import TaskState
from ..model.scopes import Scope
from ..model.text import brief
from . import bodies, reports
from .connection import PAGE, Store, pack, unpack
from .messages import Envelope

PARTS = ("running", "waiting", "scheduled")
#: Where the jobs in each state are.
PARTS_OF = {
    TaskState.RUNNING: ("running",),
    TaskState.PENDING: ("waiting",),
    TaskState.SCHEDULED: ("scheduled",),
    TaskState.SCHEDULED_FOR_RETRY: ("waiting", "scheduled"),
}
#: With the scripts' own bound, these bound the work of one page.
MOST_CALLS, RUNNING_A_CALL = 8, 400
_PLACE = re.compile(r"-?[0-9]{1,19}")


def moment(microseconds: float) -> datetime:
    return datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(microseconds=microseconds)


def time_of_send(job: str) -> datetime:
    """A job that was moved from format 1 keeps its number, which counts tens of microseconds."""
    return moment(int(job) * (10 if len(job) < 16 else 1))


def sought(text: str | None) -> bytes | bool:
    """Text to look for, as a stored message would hold it. A command line can give half of a surrogate pair."""
    return text.encode(errors="surrogatepass") if text else False


def reprs(packed: bytes) -> tuple[str | None, str | None]:
    """None for a message that Redis does not hold, or that is damaged. Its task still has to be listed."""
    try:
        headers = Envelope.unpack(packed).headers
    except (ValueError, TypeError, LookupError):
        return None, None
    return str(headers["argsrepr"]), str(headers["kwargsrepr"])


def _is_cursor(part: str, words: Any) -> bool:
    """As ``manage/tasks`` makes them."""
    if type(words) is not list or not all(type(each) is str for each in words):
        return False
    if part == "running":
        return len(words) == 1
    return len(words) in (2, 4) and words[1].startswith(("[", "(")) and all(map(_PLACE.fullmatch, words[2:]))


def read_cursor(after: str | None) -> tuple[str, Any]:
    try:
        if not after:
            return PARTS[0], False
        part, cursor = unpack(base64.urlsafe_b64decode(after))
        if part in PARTS and (cursor is False or _is_cursor(part, cursor)):
            return part, cursor
    except (ValueError, TypeError):
        pass
    raise ConfigurationError(f"after must be the `next` of an earlier page, not {brief(after)}.")


def _info(store: Store, row: dict[str, Any], message: bytes) -> TaskInfo:
    argsrepr, kwargsrepr = reprs(bodies.load(store, message, row.get("body")))
    return TaskInfo(
        id=row["id"],
        **reports.status_fields(row),
        sent_at=time_of_send(row["job"]),
        started_at=moment(row["started_at"] * 1000) if "started_at" in row else None,
        argsrepr=argsrepr,
        kwargsrepr=kwargsrepr,
    )


def _call(store: Store, *request: object) -> tuple[list[TaskInfo], Any]:
    summary, *messages = store.run("manage/tasks", request)
    rows, cursor = unpack(summary)
    return [_info(store, row, message) for row, message in zip(rows, messages, strict=True)], cursor


def find(store: Store, task_ids: Sequence[str]) -> list[TaskInfo]:
    """Every live task with one of these ids, in the order sent."""
    found: dict[datetime, TaskInfo] = {}
    ids, cursor = [sought(each) or "" for each in task_ids], False
    while ids:
        infos, (done, cursor) = _call(store, {}, False, False, 2 * PAGE, "id", ids[: 2 * PAGE], cursor)
        found |= {info.sent_at: info for info in infos}
        ids = ids[done:]
    return [found[at] for at in sorted(found)]


def tasks(
    store: Store,
    scope: Scope,
    *,
    state: TaskState | None,
    text: str | None,
    in_arguments: bool,
    limit: int,
    after: str | None,
) -> Page[TaskInfo]:
    first, cursor = read_cursor(after)
    parts = [part for part in PARTS[PARTS.index(first) :] if state is None or part in PARTS_OF[state]]
    queues = [scope.queue] if scope.queue else sorted(reports.queue_names(store))
    running = reports.running_jobs(store) if "running" in parts else []
    reports.catch_up(store)
    found: list[TaskInfo] = []
    for calls in itertools.count():
        # One tenant's cursor must not stop between lanes, where it may name another's queue or task.
        may_stop = not (scope.tenant and cursor and len(cursor) == 2)
        if not parts or len(found) >= limit or (calls >= MOST_CALLS and may_stop):
            break
        source: Sequence[str] = queues[bisect.bisect_left(queues, cursor[0]) :] if cursor else queues
        if parts[0] == "running":
            source = running[bisect.bisect(running, cursor[0]) if cursor else 0 :][:RUNNING_A_CALL]
        request = (
            scope.filters,
            state.value if state else False,
            sought(text),
            limit - len(found),
            parts[0],
            source,
            cursor,
            in_arguments,
        )
        infos, cursor = _call(store, *request)
        found += [info for info in infos if not text or _matches(info, text, in_arguments)]
        if not cursor or (parts[0] == "running" and cursor[0] == running[-1]):
            parts, cursor = parts[1:], False
    return Page(found, base64.urlsafe_b64encode(pack((parts[0], cursor))).decode() if parts else None)


def _matches(info: TaskInfo, text: str, in_arguments: bool) -> bool:
    """The script also finds text that is only in the body, which the sender may have meant to hide."""
    return text in info.id or (in_arguments and any(text in each for each in (info.argsrepr, info.kwargsrepr) if each))
