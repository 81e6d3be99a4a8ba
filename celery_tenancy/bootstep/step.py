"""The boot step that joins the package to ``celery worker``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from celery import bootsteps, signals
from redis.exceptions import ResponseError

from ..patches.table import Moment, apply
from .node import Node


def strategy(_task: Any, _app: Any, consumer: Any, **_: object) -> Callable[..., None]:
    node: Node = consumer.tenancy_node
    return node.on_message


class TenancyStep(bootsteps.StartStopStep):
    name = "Tenancy"
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        node = self.node = consumer.tenancy_node = Node(consumer)
        consumer.on_task_request = node.dispatcher.offer
        # Celery would exit if it had to reconnect to a full Redis, and 5.6 also if the primary were demoted.
        consumer.connection_errors += (ResponseError,)
        signals.worker_shutting_down.connect(node.begin_shutdown)
        apply(Moment.BOOT, consumer)

    def start(self, consumer: Any) -> None:
        apply(Moment.CONNECT, consumer)
        self.node.start()

    def register_with_event_loop(self, _consumer: Any, hub: Any) -> None:
        self.node.dispatcher.pump.attach(hub)

    def stop(self, _consumer: Any) -> None:
        self.node.stop()

    def shutdown(self, _consumer: Any) -> None:
        self.node.close()
