"""The boot step that joins the package to ``celery worker``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import bootsteps, signals
from redis.exceptions import OutOfMemoryError, ResponseError

from .. import private
from ..hooks import wrap
from . import listeners
from .node import Node
from .runs import Launcher


def strategy(task: Any, _app: Any, consumer: Any, **_: object) -> Callable[..., None]:
    node: Node = consumer.tenancy_node
    node.launchers[task.name] = Launcher(node, task)
    return node.on_message


def _before(first: Callable[[], None]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def make(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **options: Any) -> Any:
            first()
            return original(*args, **options)

        return wrapper

    return make


def _waiting_at_most(seconds: float) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def make(drain_events: Callable[..., Any]) -> Callable[..., Any]:
        def drain_briefly(**options: Any) -> None:
            # The transport's own upkeep fails on a full Redis, and would end the worker that has to empty it.
            with contextlib.suppress(OutOfMemoryError):
                drain_events(**{**options, "timeout": seconds})

        return drain_briefly

    return make


def _unless_publishing(events: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def make(drain_events: Callable[..., Any]) -> Callable[..., Any]:
        def drain_alone(**options: Any) -> None:
            # A publisher that awaits its confirmation reads the same socket, and gevent allows one reader.
            if not events.mutex.locked():
                drain_events(**options)

        return drain_alone

    return make


class TenancyStep(bootsteps.StartStopStep):
    name = "Tenancy"
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        node = self.node = consumer.tenancy_node = Node(consumer)
        consumer.on_task_request = node.dispatcher.offer
        # Celery would exit if it had to reconnect to a full Redis, and 5.6 also if the primary were demoted.
        consumer.connection_errors += (ResponseError,)
        if consumer.pool.is_green:
            private.let_reconnection_yield()
        listeners.wrap_control_commands()
        signals.worker_shutting_down.connect(node.begin_shutdown)
        # In a soft shutdown, that signal comes only after the wait.
        wrap(consumer.controller, "wait_for_soft_shutdown", _before(node.begin_shutdown))
        # A worker can also be stopped without a signal.
        wrap(consumer.controller, "signal_consumer_close", _before(node.begin_shutdown))
        for name in ("add_task_queue", "cancel_task_queue"):
            wrap(consumer, name, self._following_queues)

    def _following_queues(self, original: Callable[..., None]) -> Callable[..., None]:
        def change_queues(*args: Any, **options: Any) -> None:
            original(*args, **options)
            self.node.follow_queues()

        return change_queues

    def start(self, consumer: Any) -> None:
        node = self.node
        if node.dispatcher.has_children and consumer.hub:
            consumer.pool.flush = partial(private.finish_writes, consumer.pool)
            private.await_exits(consumer.pool)
        if consumer.app.conf.worker_disable_prefetch:
            private.gate_prefetch(consumer, node.dispatcher.has_room_for_ordinary)
        if not consumer.hub and node.runtime.broker_is_redis:
            # The transport looks at its prefetch only as it begins to wait, and here room is made meanwhile.
            wrap(consumer.connection, "drain_events", _waiting_at_most(0.01))
        elif not consumer.hub and consumer.event_dispatcher:
            # Celery 5.7 waits 100 ms on this connection after each message from the other.
            events = consumer.event_dispatcher
            wrap(events.connection, "drain_events", _waiting_at_most(0))
            wrap(events.connection, "drain_events", _unless_publishing(events))
        node.intake.forget_channels()
        node.follow_queues()
        node.open()
        node.dispatcher.active = not node.shutting_down
        node.redis_source.rouse()

    def register_with_event_loop(self, _consumer: Any, hub: Any) -> None:
        self.node.dispatcher.pump.attach(hub)

    def stop(self, consumer: Any) -> None:
        node = self.node
        node.dispatcher.active = False
        node.dispatcher.call_soon(node.dispatcher.land)
        if consumer.hub:
            node.dispatcher.run_calls()
        node.dispatcher.forget_ordinary()
        node.intake.stop()
        node.dispatcher.call_soon(node.broker_source.give_back)
        if consumer.hub:
            node.dispatcher.run_calls()
        node.dispatcher.wake()

    def shutdown(self, _consumer: Any) -> None:
        self.node.close()
