"""The past, as Redis keeps it: usage, timings, and the log of operators' actions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import Any

from ..model.history import Action, Timings, Usage
from .connection import Store, unpack
from .listing import moment

ACTIONS_KEPT, ROWS_A_READ = 1000, 1000
#: In seconds.
STEPS = {"minute": 60, "hour": 3600}


def _usage_by_day(store: Store, days: range, fields: list[bytes] | None) -> dict[int, dict[bytes, Any]]:
    """These fields of each day, or else all. One round trip takes a page of every day."""
    found: dict[int, dict[bytes, Any]] = {day: {} for day in days}
    cursors = dict.fromkeys(days, 0)
    with store.client() as client:
        while cursors:
            pipeline = client.pipeline(transaction=False)
            for day, cursor in cursors.items():
                key = f"{store.prefix}usage:{day}"
                pipeline.hmget(key, fields) if fields else pipeline.hscan(key, cursor, count=ROWS_A_READ)
            for day, reply in zip(list(cursors), pipeline.execute(), strict=True):
                cursors[day], rows = (0, zip(fields, reply, strict=True)) if fields else reply
                found[day].update(rows)
            cursors = {day: cursor for day, cursor in cursors.items() if cursor}
    return found


def usage(store: Store, days: range, tenant: str | None) -> Iterator[Usage]:
    """``days`` count from the epoch."""
    with store.client() as client:
        numbers = client.hgetall(f"{store.prefix}usage_names")
    names = {number.decode(): name.decode() for name, number in numbers.items()}
    own = [f"{number}:{tenant}".encode() for number in names] if tenant else None
    for day, rows in _usage_by_day(store, days, own).items() if names else ():
        for field, packed in rows.items():
            number, _, owner = field.decode().partition(":")
            # A name that is missing came after the names were read, and so did its row.
            if packed and number in names:
                runs, failures, milliseconds, *costs = unpack(packed)
                named = {names[each]: cost for each, cost in dict(*costs).items() if each in names}
                on = date(1970, 1, 1) + timedelta(day)
                yield Usage(owner or None, names[number], on, runs, failures, milliseconds / 1000, named)


def usage_size(store: Store, days: range) -> tuple[int, int]:
    """How many rows there are, and about how many bytes they take."""
    with store.client() as client:
        pipeline = client.pipeline(transaction=False)
        for key in (f"{store.prefix}usage:{day}" for day in days):
            pipeline.hlen(key).memory_usage(key, samples=50)
        replies = pipeline.execute()
    return sum(replies[::2]), sum(filter(None, replies[1::2]))


def timing_field(measure: str, bucket: int | str, tier: str, queue: str) -> str:
    """``bucket`` is an index into the buckets, "total" for their sum in microseconds, or "" for a plain count."""
    return f"{measure}\0{bucket}\0{tier}\0{queue}"


def add_timings(store: Store, *, worker: str, serial: int, amounts: Mapping[str, int]) -> None:
    """A resend under the same serial adds nothing."""
    store.call("worker/timings", (worker, serial, amounts))


def _timings(fields: Mapping[bytes, bytes], at: Any) -> list[Timings]:
    rows: dict[tuple[str, str], Timings] = {}
    for field, amount in fields.items():
        measure, bucket, tier, queue = field.decode().split("\0", 3)
        row = rows.get((queue, tier)) or rows.setdefault((queue, tier), Timings(queue, tier, at))
        if not bucket:
            setattr(row, measure, int(amount))
        elif bucket == "total":
            getattr(row, measure).total = int(amount) / 1e6
        else:
            getattr(row, measure).counts[int(bucket)] = int(amount)
    return [rows[key] for key in sorted(rows)]


def timings(store: Store) -> list[Timings]:
    with store.client() as client:
        return _timings(client.hgetall(f"{store.prefix}timings"), None)


def activity(store: Store, step: str, periods: range) -> list[Timings]:
    """``periods`` are minutes or hours from the epoch."""
    with store.client() as client:
        pipeline = client.pipeline(transaction=False)
        for period in periods:
            pipeline.hgetall(f"{store.prefix}timings:{step}:{period}")
        hashes = zip(periods, pipeline.execute(), strict=True)
    return [row for period, fields in hashes for row in _timings(fields, moment(period * STEPS[step] * 1e6))]


def log_actions(store: Store, user: str, action: str, entries: Sequence[tuple[str | None, Mapping[str, str]]]) -> None:
    """Each entry has a tenant and details."""
    rows = [{"user": user, "action": action, "tenant": each or False, "details": details} for each, details in entries]
    store.call("manage/log", (ACTIONS_KEPT, rows))


def actions(store: Store) -> list[Action]:
    with store.client() as client:
        entries = map(unpack, client.lrange(f"{store.prefix}actions", 0, -1))
    return [
        Action(moment(each["at"] * 1000), each["user"], each["action"], each["tenant"] or None, dict(each["details"]))
        for each in entries
    ]
