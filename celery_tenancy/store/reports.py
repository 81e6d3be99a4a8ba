"""Reading the store for people: queues, tenants, tasks, limits and workers."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from ..model.rates import Rate
from ..model.reports import Counts, QueueInfo, TaskState, TaskStatus, TenantInfo
from ..model.scopes import Scope
from ..model.text import shorten
from .connection import Store, pages
from .policy import Rules, loaded_allowance, loaded_rate

#: A report sees to overdue timers in at most this many calls. Workers, or the next report, do the rest.
CATCH_UP_CALLS = 20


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
    now: float
    #: Timers are overdue, so some counts lag.
    is_behind: bool
    queues: list[dict[str, Any]]
    tenants: list[dict[str, Any]]


def report(store: Store, *, queues: Sequence[str] = (), tenants: Sequence[str] = ()) -> Report:
    for _ in range(CATCH_UP_CALLS):
        found = Report(*store.call("manage/report", (queues, tenants)))
        if not (found.is_behind and (queues or tenants)):
            break
    return found


def catch_up(store: Store) -> None:
    """Sees to overdue timers, which no worker may be there to do."""
    if report(store).is_behind:
        report(store, queues=[""])


def now(store: Store) -> int:
    return int(report(store).now)


def workers(store: Store) -> list[Worker]:
    moment = now(store)
    with store.client() as client:
        alive = {each.decode() for each in client.zrangebyscore(f"{store.prefix}leases", moment, "+inf")}
    return [Worker(**record) for worker, record in store.records("workers").items() if worker in alive]


def _counts(parts: Iterable[Mapping[str, int]], paused: bool = False) -> dict[str, int]:
    rows = list(parts)
    counts = {state: sum(row.get(state, 0) for row in rows) for state in ("waiting", "held", "scheduled", "running")}
    runnable = 0 if paused else counts["waiting"] - counts["held"]
    waiting = counts["waiting"] + sum(row.get("blocked", 0) for row in rows)
    return {**counts, "waiting": waiting, "held": waiting - runnable, "runnable": runnable}


def controlled(store: Store, kind: str) -> dict[str, Any]:
    """What an operator has set for each "scope", "task" or "limit", by the rest of its id."""
    return {key.removeprefix(f"{kind}:"): row for key, row in store.records("controls", f"{kind}:*").items()}


def scopes(store: Store) -> dict[Scope, Any]:
    """The scopes that are paused or draining."""
    return {Scope.from_id(name): row for name, row in controlled(store, "scope").items()}


def queue_names(store: Store) -> list[str]:
    with store.client() as client:
        return [name.decode() for name in client.smembers(f"{store.prefix}queues")]


def queues(store: Store, also: Iterable[str]) -> list[QueueInfo]:
    served = Counter(name for worker in workers(store) for name in worker.queues)
    wanted = {*also, *served, *(scope.queue for scope in scopes(store) if scope.queue)}
    names = sorted({*wanted, *queue_names(store)})
    rows = [row for page in pages(names) for row in report(store, queues=page).queues]
    counts: defaultdict[str, defaultdict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    with store.client() as client:
        for field, count in client.hgetall(f"{store.prefix}counts").items():
            state, tier, name = field.decode().split("\0", 2)
            counts[name][tier][state] = int(count)
        wanted.update(name.decode() for name in client.smembers(f"{store.prefix}endings"))
    return [
        QueueInfo(
            **_counts(counts[name].values(), "paused" in row),
            name=name,
            paused="paused" in row,
            paused_by=row.get("paused_by"),
            draining="draining" in row,
            oldest_wait=row["oldest_wait"] / 1000,
            workers=served[name],
            tiers={tier: Counts(**_counts([own], "paused" in row)) for tier, own in sorted(counts[name].items())},
        )
        for name, row in zip(names, rows, strict=True)
        if name in wanted or counts[name]
    ]


def _shown(value: Any) -> str | float | None:
    return str(loaded_rate(value)) if isinstance(value, dict) else value or None


def tenants(store: Store, ids: Sequence[str]) -> list[TenantInfo]:
    rows = [row for page in pages(ids) for row in report(store, tenants=page).tenants]
    infos = []
    for tenant, row in zip(ids, rows, strict=True):
        counts = _counts([row])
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


def _busiest_ids(store: Store, limit: int | None, offset: int) -> list[str]:
    """Roughly in order. Tenants that are paused or draining, but have no work, come last."""
    with store.client() as client:
        if limit is None:
            listed = [tenant for page in store.members("busiest", 1000) for tenant in page]
        else:
            listed = [each.decode() for each in client.zrange(f"{store.prefix}busiest", offset, offset + limit - 1)]
        if len(listed) == limit:
            return listed
        marked = sorted({scope.tenant for scope in scopes(store) if scope.tenant})
        scores = client.zmscore(f"{store.prefix}busiest", marked) if marked else ()
        idle = [tenant for tenant, score in zip(marked, scores, strict=True) if score is None]
        skipped = 0 if limit is None else max(offset - client.zcard(f"{store.prefix}busiest"), 0)
    return list(dict.fromkeys(listed + idle[skipped:]))[:limit]


def busiest_tenants(store: Store, limit: int | None, offset: int) -> list[TenantInfo]:
    infos = tenants(store, _busiest_ids(store, limit, offset))
    infos.sort(key=lambda info: (-info.waiting - info.scheduled - info.running, info.id))
    return infos[offset:] if limit is None else infos


def status(store: Store, task_id: str) -> TaskStatus | None:
    """Of several tasks with the id, one that runs."""
    row, cursor = store.call("manage/status", (task_id, False))
    while cursor:
        other, cursor = store.call("manage/status", (task_id, cursor))
        row = other or row
    if not row:
        return None
    return TaskStatus(id=task_id, **status_fields(row))


def status_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """From what ``lib/reasons.lua`` returns."""
    limit = row.get("limit")
    if row.get("reason") == "paused":
        limit = ", ".join(f"{kind}:{name}" for kind, name in Scope.from_id(row["limit"]).filters.items())
    return {
        "task": row["task"],
        "state": TaskState(row["state"]),
        "tenant": row["tenant"] or None,
        "queue": row["queue"],
        "reason": row.get("reason"),
        "limit": limit,
        "group": shorten(row["group"]) if "group" in row else None,
        "countdown": row["countdown"] / 1000 if "countdown" in row else None,
    }


def deployed(store: Store, kind: str) -> dict[str, Any]:
    """The entries for each "task", "queue" or "limit" of the policies that Redis knows. The newest wins."""
    ages = store.records("policies")
    digests = sorted(ages, key=lambda digest: ("left" not in ages[digest], ages[digest]["since"]))
    rows = (row for digest in digests for row in store.records(f"policy:{digest}", f"{kind}:*").items())
    return {key.removeprefix(f"{kind}:"): row for key, row in rows}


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
    """Each queue and task that has waiting or scheduled jobs."""
    found = set()
    with store.client() as client:
        for part in ("waiting", "scheduled"):
            low = b"-"
            while members := client.zrangebylex(f"{store.prefix}catalogue:{part}", low, "+", 0, 1):
                queue, task, _ = members[0].split(b"\0", 2)
                found.add((queue.decode(), task.decode()))
                low = b"[%b\0%b\1" % (queue, task)
    return found


def running_jobs(store: Store) -> list[str]:
    with store.client() as client:
        held = [client.hvals(f"{store.prefix}held:{worker}") for worker in store.records("workers")]
    return sorted(job.decode() for jobs in held for job in jobs)


def policies(store: Store, digests: Iterable[str]) -> dict[str, Any]:
    """For each digest, the policy's ``rules`` and ``entries``."""
    entries = {digest: store.records(f"policy:{digest}") for digest in set(digests)}
    return {
        digest: {"rules": dict(list(zip(Rules._fields, rows.pop("rules"), strict=True))[1:]), "entries": rows}
        for digest, rows in entries.items()
        if rows
    }


class Disagreement(NamedTuple):
    hosts: tuple[str, str]
    #: The settings, tasks, queues and limits on which they differ.
    names: list[str]
    seconds: float

    def __str__(self) -> str:
        return f"The workers {' and '.join(self.hosts)} disagree on {', '.join(self.names[:5])}"


def disagreements(store: Store) -> list[Disagreement]:
    """Between the policies of live workers. In a queue that both serve, the newer one holds."""
    hosts = {worker.policy: worker.hostname for worker in workers(store)}
    if len(hosts) < 2:
        return []
    ages, moment, found = store.records("policies"), now(store), []
    texts = {digest: policy["rules"] | policy["entries"] for digest, policy in policies(store, hosts).items()}
    for one, other in itertools.combinations(sorted(texts, key=lambda digest: ages[digest]["since"]), 2):
        if names := [name for name, entry in texts[one].items() if texts[other].get(name, entry) != entry]:
            since = max(ages[digest].get("back", ages[digest]["since"]) for digest in (one, other))
            found.append(Disagreement((hosts[one], hosts[other]), names, (moment - since) / 1000))
    return found


def events(store: Store) -> dict[Event, int]:
    with store.client() as client:
        rows = client.hgetall(f"{store.prefix}counters")
    return {Event(*field.decode().split("\0", 3)): int(count) for field, count in rows.items()}
