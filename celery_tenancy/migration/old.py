"""Reading format 1's keys with plain commands."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from ..model.scopes import Scope
from ..store import slots
from ..store.connection import Store, unpack
from ..store.keys import FORMAT_VERSION


def key(store: Store, name: str) -> str:
    return f"{store.prefix.removesuffix(f'{FORMAT_VERSION}:')}1:{name}"


def _records(store: Store, name: str) -> Iterator[tuple[str, Any]]:
    with store.client() as client:
        for field, packed in client.hscan_iter(key(store, name), count=1000):
            yield field.decode(), unpack(packed)


def is_in_use(store: Store) -> bool:
    with store.client() as client:
        return bool(client.exists(key(store, "meta")))


def message(store: Store, job: str) -> bytes:
    with store.client() as client:
        return client.hget(key(store, "messages"), job) or b""


def job_count(store: Store) -> int:
    with store.client() as client:
        return int(client.hlen(key(store, "jobs")))


def hostnames(store: Store) -> list[str]:
    """Of its workers, with those that have died and not yet been noticed."""
    return sorted(worker["hostname"] for _, worker in _records(store, "workers"))


def lanes_in(store: Store, scope: Scope) -> dict[str, Any]:
    return {name: lane for name, lane in _records(store, "lanes") if scope.filters.items() <= lane.items()}


def running_in(store: Store, scope: Scope) -> list[str]:
    """The ids of the tasks that its workers are running."""
    lanes, ids = lanes_in(store, scope), []
    for worker, _ in _records(store, "workers"):
        with store.client() as client:
            held = [job for ticket, job in client.hgetall(key(store, f"held:{worker}")).items() if ticket != b"serial"]
            jobs = [unpack(packed) for packed in client.hmget(key(store, "jobs"), held) if packed] if held else []
        ids += [job["id"] for job in jobs if job.get("lane") in lanes]
    return ids


def slot_state(store: Store, name: str) -> slots.SlotState | None:
    """None unless it has the processor, and has yet to hand it over."""
    with store.client() as client:
        fields = client.hkeys(key(store, f"slots:{name}"))
    if not fields or b"epoch_before" in fields:
        return None
    # Both formats keep a processor in the same layout.
    old_store = copy.copy(store)
    old_store.prefix = key(store, "")
    return slots.read(old_store, name)
