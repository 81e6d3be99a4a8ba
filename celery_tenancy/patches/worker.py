"""The wrappers for a worker. Each takes the original, and after start-up also the worker's consumer."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

from kombu.exceptions import OperationalError
from redis.exceptions import OutOfMemoryError

from ..app.connections import is_redis
from ..app.extension import extension_of
from ..compat import private

STEP = "celery_tenancy.bootstep.step:TenancyStep"

Original = Callable[..., Any]


def setup_queues(original: Original, worker: Any, *args: Any, **options: Any) -> None:
    """Unlike a signal's receiver, this can stop start-up by raising."""
    extension_of(worker.app).queues.add_tier_queues()
    original(worker, *args, **options)


def setup_includes(original: Original, worker: Any, *args: Any, **options: Any) -> None:
    original(worker, *args, **options)
    if extension_of(worker.app).in_use:
        worker.app.steps["consumer"].add(STEP)


def begin_shutdown(original: Original, consumer: Any, *args: Any, **options: Any) -> Any:
    """Celery's signal comes only after a soft shutdown's wait, and not at all if the worker stops itself."""
    consumer.tenancy_node.begin_shutdown()
    return original(*args, **options)


def change_queues(original: Original, consumer: Any, *args: Any, **options: Any) -> None:
    original(*args, **options)
    consumer.tenancy_node.follow_queues()
    with contextlib.suppress(OperationalError):  # the lease's next renewal does it then
        consumer.tenancy_node.register()


def sleep(_original: Original, _consumer: Any, seconds: float) -> None:
    """gevent's own patching makes Celery import kombu too early, so a wait for the broker would stop every task."""
    time.sleep(seconds)


def flush_pool(_original: Original, consumer: Any) -> None:
    private.finish_writes(consumer.pool)


def on_child_exit(original: Original, _consumer: Any, hub: Any, process: Any) -> None:
    """A child's pipe closes a moment before it can be reaped. A prefork pool that looks too early stops watching it.

    It would then replace the child only after 5 seconds, and end the worker if it had to reconnect meanwhile.
    """
    deadline = time.monotonic() + 1
    while process.exitcode is None and time.monotonic() < deadline:
        time.sleep(0.001)
    original(hub, process)


def can_consume(_original: Original, consumer: Any) -> bool:
    """The test of ``worker_disable_prefetch`` would shut the broker out while our tasks fill the pool."""
    qos = consumer.task_consumer.channel.qos
    return bool(consumer.tenancy_node.dispatcher.has_room_for_ordinary() and type(qos).can_consume(qos))


def drain_tasks(original: Original, _consumer: Any, **options: Any) -> None:
    """The transport looks at its prefetch only as it begins to wait, and here room is made meanwhile."""
    # Its own upkeep fails on a full Redis, and would end the worker that has to empty it.
    with contextlib.suppress(OutOfMemoryError):
        original(**{**options, "timeout": 0.01})


def drain_or_restart(original: Original, consumer: Any, connection: Any, **options: Any) -> None:
    """Once a write has found the connection broken, kombu opens a new one unasked, on which nothing is consumed."""
    if connection is not consumer.task_consumer.channel.connection:
        raise ConnectionResetError("The connection to the broker was closed.")
    original(connection, **options)


def drain_events(original: Original, consumer: Any, **options: Any) -> None:
    """Celery 5.7 waits 100 ms on the events' connection after each message from the other."""
    # A publisher that awaits its confirmation reads the same socket, and gevent allows one reader.
    if not consumer.event_dispatcher.mutex.locked():
        original(**{**options, "timeout": 0})


def is_green(consumer: Any) -> bool:
    return bool(consumer.pool.is_green)


def has_async_children(consumer: Any) -> bool:
    return bool(consumer.hub and consumer.tenancy_node.dispatcher.has_children)


def disables_prefetch(consumer: Any) -> bool:
    return bool(consumer.app.conf.worker_disable_prefetch) and is_redis(consumer.connection)


def blocks_on_redis(consumer: Any) -> bool:
    return not consumer.hub and is_redis(consumer.connection)


def blocks_on_amqp(consumer: Any) -> bool:
    return not consumer.hub and consumer.connection.transport.driver_type == "amqp"


def blocks_on_events(consumer: Any) -> bool:
    return bool(not consumer.hub and not is_redis(consumer.connection) and consumer.event_dispatcher)
