"""Reading the store for people: queues, tenants, tasks, limits and workers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from ..model.rates import Rate
from ..model.reports import Counts, QueueInfo, TaskState, TaskStatus, TenantInfo
from ..model.text import shorten
from .connection import Store, pages
from .policy import loaded_allowance, loaded_rate


class Worker(NamedTuple):
    policy: str
    hostname: str
    queues: list[str]
    backlog: str


class Event(NamedTuple):
    #: "outcome" or "limit".
    kind: str
    label: str
    tier: str
    queue: str


@dataclass(frozen=True)
class Server:
    """What Redis says of itself. A field is None if Redis would not say."""

    version: tuple[int, ...] | None
    cluster: bool
    eviction: str | None
    maxmemory: int | None
    append_only: bool | None

    @property
    def may_evict(self) -> str | None:
        return self.eviction if self.maxmemory and self.eviction != "noeviction" else None


def server(store: Store) -> Server:
    with store.client() as client:
        try:
            info = client.info()
        except ResponseError:
            info = {}
    version = info.get("redis_version")
    return Server(
        version=tuple(int(part) for part in str(version).split(".")[:2]) if version else None,
        cluster=bool(info.get("cluster_enabled")),
        eviction=info.get("maxmemory_policy"),
        maxmemory=info.get("maxmemory"),
        append_only=bool(info["aof_enabled"]) if "aof_enabled" in info else None,
    )


def is_in_use(store: Store) -> bool:
    with store.client() as client:
        return bool(client.exists(f"{store.prefix}meta"))


class Report(NamedTuple):
    now: int
    queues: list[dict[str, Any]]
    tenants: list[dict[str, Any]]


def report(store: Store, *, queues: Sequence[str] = (), tenants: Sequence[str] = ()) -> Report:
    return Report(*store.call("report", (queues, tenants)))


def now(store: Store) -> int:
    return report(store).now


def workers(store: Store) -> list[Worker]:
    with store.client() as client:
        alive = {each.decode() for each in client.zrangebyscore(f"{store.prefix}leases", now(store), "+inf")}
    return [Worker(**record) for worker, record in store.records("workers").items() if worker in alive]


def _counts(parts: Iterable[Mapping[str, int]], due: int = 0, paused: bool = False) -> dict[str, int]:
    rows = list(parts)
    waiting, runnable, scheduled, running = (
        sum(row[field] for row in rows) for field in ("waiting", "runnable", "scheduled", "running")
    )
    waiting, runnable = waiting + due, 0 if paused else runnable + due
    return {
        "waiting": waiting,
        "runnable": runnable,
        "held": waiting - runnable,
        "scheduled": scheduled - due,
        "running": running,
    }


def controlled(store: Store, scope: str) -> dict[str, Any]:
    """What an operator has set in one scope, by name."""
    return {key.removeprefix(f"{scope}:"): row for key, row in store.records("controls", f"{scope}:*").items()}


def queues(store: Store, also: Iterable[str]) -> list[QueueInfo]:
    fleet = workers(store)
    served = [name for worker in fleet for name in worker.queues]
    with store.client() as client:
        marked = [name.decode() for name in client.smembers(f"{store.prefix}marked_queues")]
    names = sorted({*also, *served, *marked, *store.records("queues")})
    rows = [row for page in pages(names) for row in report(store, queues=page).queues]
    infos = []
    for name, row in zip(names, rows, strict=True):
        tiers, paused = row.get("tiers") or {}, bool(row.get("paused"))
        infos.append(
            QueueInfo(
                **_counts(tiers.values(), row["due"], paused),
                name=name,
                paused=paused,
                paused_by=row.get("paused_by"),
                draining=bool(row.get("draining")),
                oldest_wait=row["oldest_wait"] / 1000,
                workers=served.count(name),
                tiers={tier: Counts(**_counts([counts], 0, paused)) for tier, counts in sorted(tiers.items())},
            )
        )
    return infos


def _shown(value: Any) -> str | float | None:
    return str(loaded_rate(value)) if isinstance(value, dict) else value or None


def tenants(store: Store, ids: Sequence[str]) -> list[TenantInfo]:
    rows = [row for page in pages(ids) for row in report(store, tenants=page).tenants]
    infos = []
    for tenant, row in zip(ids, rows, strict=True):
        counts = _counts((row.get("flows") or {}).values())
        infos.append(
            TenantInfo(
                **counts,
                id=tenant,
                tier=row["tier"] or None,
                weight=row["weight"],
                paused=bool(row.get("paused")),
                draining=bool(row.get("draining")),
                reason=row.get("reason", "queued") if counts["waiting"] else None,
                oldest_wait=row["oldest_wait"] / 1000,
                usage=round(row["usage"] / 1000, 3),
                overrides={field: _shown(value) for field, value, _ in sorted(row["overrides"])},
                override_ttls={field: left / 1000 for field, _, left in sorted(row["overrides"]) if left},
            )
        )
    return infos


def busiest_tenants(store: Store, limit: int | None, offset: int) -> list[str]:
    if limit is None:
        return list(dict.fromkeys(tenant for page in store.members("busiest", 1000) for tenant in page))
    with store.client() as client:
        return [each.decode() for each in client.zrange(f"{store.prefix}busiest", offset, offset + limit - 1)]


def status(store: Store, task_id: str) -> TaskStatus | None:
    row = store.call("status", (task_id,))
    if not row:
        return None
    reason = row.get("reason")
    if reason == "queued":
        known = row.get("known") or {}
        if not any(row["queue"] in worker.queues and worker.policy in known for worker in workers(store)):
            reason = "no-worker"
    return TaskStatus(
        id=task_id,
        task=row["task"],
        state=TaskState(row["state"]),
        tenant=row["tenant"] or None,
        queue=row["queue"],
        reason=reason,
        limit=row.get("limit"),
        group=shorten(row["group"]) if "group" in row else None,
        countdown=row["countdown"] / 1000 if "countdown" in row else None,
    )


def deployed(store: Store, scope: str) -> dict[str, Any]:
    """The tasks, queues or limits of the policy in force, by name."""
    return {key.removeprefix(f"{scope}:"): row for key, row in store.records("policy", f"{scope}:*").items()}


def known_limits(store: Store) -> dict[str, Rate | int]:
    return {name: loaded_allowance(row) for name, row in (store.records("limiters") | deployed(store, "limit")).items()}


def limit_overrides(store: Store) -> list[tuple[str, str | None, Rate | int]]:
    return [(row["name"], row.get("group"), loaded_allowance(row)) for row in controlled(store, "limit").values()]


def task_rate_overrides(store: Store) -> dict[str, tuple[str, Rate | None]]:
    """For each task: the declared rate that was overridden, and the rate that took its place."""
    rows = controlled(store, "task").items()
    return {
        name: (row["instead_of"], loaded_rate(row["rate"]) if "rate" in row else None)
        for name, row in rows
        if "instead_of" in row
    }


def waiting_tasks(store: Store) -> set[tuple[str, str]]:
    """Each queue and task that has jobs. It reads every lane."""
    return {(lane["queue"], lane["task"]) for lane in store.records("lanes").values()}


def policies(store: Store, digests: Iterable[str]) -> dict[str, Any]:
    wanted = set(digests)
    return {digest: policy for digest, policy in store.records("policy_texts").items() if digest in wanted}


def events(store: Store) -> dict[Event, int]:
    with store.client() as client:
        rows = client.hgetall(f"{store.prefix}counters")
    return {Event(*field.decode().split("\0", 3)): int(count) for field, count in rows.items()}
