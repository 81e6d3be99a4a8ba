"""Celery's remote control, made durable: revoke, rate_limit and purge."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kombu.exceptions import OperationalError
from kombu.utils.functional import maybe_list

from ..rules.errors import ConfigurationError
from ..rules.rates import parse_celery_rate
from ..store import controls, removal, reports
from . import private
from .endings import write_endings
from .filing import stamp_marks
from .publisher import Publisher
from .runtime import Runtime, runtime_of
from .tasks import AbortableTask

REVOKES = ("revoke", "terminate", "revoke_by_stamped_headers")

Progress = Callable[[int], object]


def revoke_marks(command: str, arguments: Mapping[str, Any]) -> list[str]:
    if command != "revoke_by_stamped_headers":
        return [removal.id_mark(task_id) for task_id in maybe_list(arguments.get("task_id")) or ()]
    stamps = arguments.get("headers") or {}
    if isinstance(stamps, Mapping):
        return stamp_marks(stamps)
    # The command line sends a list of "header=value".
    return [mark for pair in stamps for mark in stamp_marks(dict([pair.partition("=")[::2]]))]


def revoke(runtime: Runtime, marks: Sequence[str]) -> list[str]:
    """Says "cancelled", "finished" or "unknown" of each mark."""
    found, queues = removal.revoke(runtime.link, marks)
    write_endings(runtime, queues)
    return found


def evict(runtime: Runtime, scope: str, name: str, how: str, progress: Progress | None = None) -> int:
    """Takes every job out first, so that none starts while results are being written."""
    taken, queues = removal.evict(runtime.link, scope, name, how)
    write_endings(runtime, queues, progress=progress)
    return taken


def cancel_all(runtime: Runtime, scope: str, name: str, progress: Progress | None) -> int:
    # In this order, or the slots that the aborted tasks free would go to the waiting ones.
    taken, queues = removal.evict(runtime.link, scope, name, "cancel")
    aborted = removal.abort_running(runtime.link, scope, name)
    write_endings(runtime, queues, progress=progress)
    # A running task may have sent its retry in between.
    return taken + aborted + evict(runtime, scope, name, "cancel", progress)


def set_task_rate(runtime: Runtime, name: str, rate: object) -> bool:
    """Returns False if the task is not one of ours."""
    task = private.registered_task(runtime.app, name)
    if isinstance(task, AbortableTask):
        controls.set_task_rate(runtime.link, name, parse_celery_rate("rate_limit", rate), task.declared_rate)
    return isinstance(task, AbortableTask)


def runtime_with_store(app: Any) -> Runtime | None:
    """The command line does not import an app's tasks, so Redis itself is asked whether the app has a store."""
    runtime = runtime_of(app)
    if not app.finalized and app.autofinalize:
        app.finalize()
    if runtime.in_use:
        return None if app.conf.task_always_eager else runtime
    with contextlib.suppress(OperationalError, ConfigurationError):
        if runtime.broker_is_redis and reports.is_in_use(runtime.link):
            return runtime
    return None


def purge(runtime: Runtime, queues: Iterable[str]) -> int:
    """Cancels what waits for these queues. Returns how many of them the broker's own purge will not count."""
    purged = 0
    with Publisher(runtime) as publisher:
        for queue in queues:
            cancelled = evict(runtime, "queue", queue, "cancel")
            purged += 0 if runtime.in_broker else cancelled
            for name in set(runtime.tier_queues(queue)) - {queue}:
                with publisher.channel() as channel:
                    bound = runtime.queue(name)(channel)
                    bound.declare()
                    purged += bound.purge() or 0
    return purged


def wrap_broadcast(original: Callable[..., Any]) -> Callable[..., Any]:
    def broadcast(control: Any, command: str, arguments: Any = None, *args: Any, **options: Any) -> Any:
        runtime = runtime_with_store(control.app) if command in (*REVOKES, "rate_limit") else None
        given = {**options, **(arguments or {})}
        if runtime and command == "rate_limit":
            set_task_rate(runtime, given["task_name"], given["rate_limit"])
        elif runtime:
            revoke(runtime, revoke_marks(command, given))
        return original(control, command, arguments, *args, **options)

    return broadcast


def wrap_purge(original: Callable[..., int]) -> Callable[..., int]:
    def control_purge(control: Any, *args: Any, **options: Any) -> int:
        runtime = runtime_with_store(control.app)
        purged = 0
        if runtime:
            runtime.add_tier_queues()
            purged = purge(runtime, list(control.app.amqp.queues.consume_from))
        return purged + (original(control, *args, **options) or 0)

    return control_purge
