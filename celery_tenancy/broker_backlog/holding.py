"""The broker's messages that a worker has taken but not started."""

from __future__ import annotations

import heapq
import itertools
import math
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from ..sending.backlog import DEFERRED

# Past these, a message that is not due goes to the back of its queue, at a gentle pace.
MOST_HELD, MOST_HELD_BYTES = 1000, 32 * 2**20
ROTATION_PAUSE, ROTATION_PAGE = 0.05, 100


@dataclass(eq=False)
class Delivery:
    message: Any
    #: The broker queue that it came from.
    queue: str
    ticket: str | None = None
    #: By the monotonic clock.
    due: float = 0
    received: float = field(default_factory=time.monotonic)
    #: Where it is to be published again, and with which headers changed.
    destination: str | None = None
    new_headers: dict[str, Any] = field(default_factory=dict)


class Holding:
    """No message is kept for longer than ``longest``, so none outlives a visibility or consumer timeout."""

    def __init__(self, longest: float) -> None:
        self.longest = longest
        self.ready: defaultdict[str, deque[Delivery]] = defaultdict(deque)
        #: How many of each queue's messages are waiting out a countdown.
        self.waiting: Counter[str] = Counter()
        self._heap: list[tuple[float, int, Delivery]] = []
        self._order = itertools.count()
        self._bytes = 0

    def _is_full(self, spare: int = 0) -> bool:
        return len(self._heap) >= MOST_HELD + spare or self._bytes >= MOST_HELD_BYTES * (2 if spare else 1)

    @property
    def has_room(self) -> bool:
        return not self._is_full(ROTATION_PAGE)

    def add(self, delivery: Delivery) -> None:
        now = time.monotonic()
        if delivery.due <= now:
            self.ready[delivery.queue].append(delivery)
            return
        until = min(delivery.due, delivery.received + self.longest)
        if self._is_full() and until > now + 1:
            until = now + ROTATION_PAUSE
        heapq.heappush(self._heap, (until, next(self._order), delivery))
        self.waiting[delivery.queue] += 1
        self._bytes += len(delivery.message.body)

    def _pop(self) -> Delivery:
        delivery = heapq.heappop(self._heap)[2]
        self.waiting[delivery.queue] -= 1
        self._bytes -= len(delivery.message.body)
        return delivery

    def next_at(self) -> float:
        oldest = min((queue[0].received for queue in self.ready.values() if queue), default=math.inf)
        return min(self._heap[0][0] if self._heap else math.inf, oldest + self.longest + 1)

    def advance(self) -> list[Delivery]:
        """Makes ready what is due. Returns what has to go back to the broker."""
        now, back = time.monotonic(), []
        for queue in self.ready.values():
            while queue and queue[0].received + self.longest + 1 <= now:
                back.append(queue.popleft())
        due: list[Delivery] = []
        while self._heap and self._heap[0][0] <= now:
            delivery = self._pop()
            (due if delivery.due <= now else back).append(delivery)
        # They have had their wait, so they go before messages that have not been looked at.
        for delivery in reversed(due):
            self.ready[delivery.queue].appendleft(delivery)
        return back

    def reconsider(self) -> None:
        """A limit or a pause has changed, so what limits sent back may be free to start."""
        for delivery in [self._pop() for _ in range(len(self._heap))]:
            if DEFERRED in delivery.message.headers:
                delivery.due = 0
            self.add(delivery)

    def drain(self) -> list[Delivery]:
        everything = [self._pop() for _ in range(len(self._heap))]
        for queue in self.ready.values():
            everything += queue
            queue.clear()
        return everything
