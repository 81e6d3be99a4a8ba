"""Driving workers by hand. A worker acts only when a real one would: on a notice, a task's end, or its own timer."""

from __future__ import annotations

import glob
import itertools
import math
from collections.abc import Iterable
from typing import Any

from ..store.connection import Store
from .clock import Clock
from .worker import Worker

_EVERYONE = "all"


class Driver:
    """Call its methods with its ``clock`` in force."""

    def __init__(self, store: Store) -> None:
        self.clock = Clock(store)
        self.workers: list[Worker] = []
        self._numbers = itertools.count(1)
        self._prefix = store.prefix
        with store.client() as client:
            self._subscription = client.pubsub()
        self._subscription.psubscribe(self._pattern(_EVERYONE))

    def _pattern(self, addressee: str) -> str:
        return f"{glob.escape(self._prefix)}*{addressee}"

    def start(self, app: Any, queues: Iterable[str], slots: int, lease: float | None = None) -> Worker:
        worker = Worker(app, self.clock, f"worker{next(self._numbers)}@testing", queues, slots, lease)
        self._subscription.psubscribe(self._pattern(worker.id))
        self.deliver_notices()
        self.workers.append(worker)
        worker.node.start(threads=False)
        return worker

    def kill(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self._subscription.punsubscribe(self._pattern(worker.id))
        self.deliver_notices()
        worker.discard()

    def shut_down(self, worker: Worker) -> None:
        worker.shut_down()
        self.kill(worker)

    def deliver_notices(self) -> None:
        """Redis answers the ping after every notice that it has published so far."""
        self._subscription.ping()
        while (message := self._subscription.get_message(timeout=None) or {}).get("type") != "pong":
            if message.get("type") == "pmessage":
                for worker in self.workers:
                    if message["channel"].decode().endswith((_EVERYONE, worker.id)):
                        worker.notices.append(message["data"].decode())

    def work(self) -> None:
        """Lets the workers do all that they can do at this moment."""
        heard = False
        while True:
            due = [worker for worker in self.workers if worker.due_at <= self.clock.now]
            if heard and not due:
                return
            for worker in due:
                worker.work()
            self.deliver_notices()
            heard = True

    @property
    def due_at(self) -> float:
        return min((worker.due_at for worker in self.workers), default=math.inf)

    def close(self) -> None:
        """Tells Redis nothing, so it may be gone already."""
        while self.workers:
            self.workers.pop().discard()
        self._subscription.close()
