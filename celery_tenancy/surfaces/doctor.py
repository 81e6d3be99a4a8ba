"""``doctor``: what is wrong with a deployment, and how to mend it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ..app.connections import check_server
from ..model.errors import ConfigurationError
from ..model.reports import Finding, QueueInfo, SlotInfo
from ..model.text import counted
from ..store import reports
from ..store.connection import Store
from ..store.reports import Worker

#: In seconds. Workers that disagree for longer are not in the middle of a deploy.
LONGEST_DEPLOY = 3600


def _redis(store: Store) -> Iterator[Finding]:
    server = reports.server(store)
    try:
        check_server(server, store.address)
    except ConfigurationError as error:
        problem, _, remedy = str(error).rpartition(". ")
        yield Finding("error", f"{problem}.", remedy)
    if server.version is None:
        yield Finding(
            "warning",
            "Redis does not answer INFO, so its version, eviction and persistence are unknown.",
            "Allow INFO for this user, or check by hand for Redis 7 or later, noeviction and appendonly.",
        )
    if server.append_only is False:
        yield Finding(
            "warning",
            "Redis keeps no append-only file, so a crash loses all that came after its last snapshot.",
            "Set appendonly to yes.",
        )


def _unserved(store: Store, queues: Sequence[QueueInfo], workers: Sequence[Worker]) -> Iterator[Finding]:
    for queue in queues:
        if (size := queue.waiting + queue.scheduled) and not queue.workers:
            yield Finding(
                "error",
                f"No worker serves the queue {queue.name!r}, which has {counted(size, 'task')} waiting.",
                f"Start a worker with -Q {queue.name}, or clear the queue.",
            )
    policies = reports.policies(store, [worker.policy for worker in workers])
    for name, task in sorted(reports.waiting_tasks(store)):
        serving = [worker for worker in workers if name in worker.queues]
        if serving and not any(f"task:{task}" in policies[worker.policy]["entries"] for worker in serving):
            yield Finding(
                "error",
                f"No worker of the queue {name!r} knows the task {task!r}, which waits there.",
                f"Deploy a worker that has it, or run: celery -A APP tenancy clear --task {task}",
            )


def _clashes(store: Store, workers: Sequence[Worker]) -> Iterator[Finding]:
    for found in reports.disagreements(store):
        is_lasting = found.seconds > LONGEST_DEPLOY
        yield Finding(
            "error" if is_lasting else "warning",
            f"{found}{', and have for over an hour' * is_lasting}. In a queue that both serve, the newer policy holds.",
            "Finish the deploy, or give separate services a tenancy_key_prefix each.",
        )
    if len({worker.backlog for worker in workers}) > 1:
        yield Finding(
            "warning", "Some workers use the Redis backlog, and some the broker's.", "Give all one tenancy_backlog."
        )


def _slots(infos: Sequence[SlotInfo], tick_intervals: Mapping[str, float], error_texts: bool) -> Iterator[Finding]:
    for info in infos:
        silent = info.last_tick is None or info.last_tick > 3 * tick_intervals[info.name] + 5
        if silent and not (info.finished or info.running):
            since = "yet" if info.last_tick is None else f"for {info.last_tick:.0f} s"
            yield Finding(
                "error",
                f"Beat does not drive the slot processor {info.name!r}: no tick has run {since}.",
                "Run celery beat with this app, and a worker for the processor's queue.",
            )
        if info.failed:
            cause = f", the last with {info.failed[-1].error}" if error_texts else ""
            yield Finding(
                "error",
                f"{counted(len(info.failed), 'slot')} of {info.name!r} failed{cause}.",
                f"Mend the cause, then run: celery -A APP tenancy slots retry {info.name}",
            )


def examine(
    store: Store,
    queues: Sequence[QueueInfo],
    slots: Sequence[SlotInfo],
    tick_intervals: Mapping[str, float],
    error_texts: bool,
) -> list[Finding]:
    workers = reports.workers(store)
    findings = [
        *_redis(store),
        *_unserved(store, queues, workers),
        *_clashes(store, workers),
        *_slots(slots, tick_intervals, error_texts),
    ]
    findings += [
        Finding(
            "warning",
            f"The queue {queue.name!r} is paused, because task {queue.paused_by} failed.",
            f"Mend the cause, then run: celery -A APP tenancy resume --queue {queue.name}",
        )
        for queue in queues
        if queue.paused_by
    ]
    return sorted(findings, key=lambda finding: finding.level)
