"""Short tasks that are claimed before there are slots for them, so that many share one call to Redis."""

from __future__ import annotations

import bisect
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable

#: A claim that has found no slot after this long goes back. ``lib/ahead.lua`` allows for it in rate limits.
LATEST_SECONDS = 0.05
#: The worker claims as many ahead as it has finished in this time.
PACE_SECONDS = 0.015
MOST = 64

Action = Callable[[], None]


class Ahead:
    """The loop starts them. Any thread may give them back, since each leaves the deque only once."""

    is_enabled = True

    def __init__(self) -> None:
        #: For each: when it is late, what starts it, and what gives it back.
        self.claims: deque[tuple[float, Action, Action]] = deque()
        #: When the latest tasks ended, by the monotonic clock.
        self.ends: deque[float] = deque(maxlen=MOST)
        self._not_before = 0.0
        self._half = 0

    @property
    def room(self) -> int:
        """How many more to claim."""
        now = time.monotonic()
        if now < self._not_before or not self.is_enabled:
            return 0
        ends = list(self.ends)
        pace = len(ends) - bisect.bisect(ends, now - PACE_SECONDS)
        # One or two tasks are no flood.
        return max(pace - len(self.claims), 0) if pace > 2 else 0

    @property
    def runs_low(self) -> bool:
        return len(self.claims) <= self._half

    @property
    def late_at(self) -> float:
        try:
            return self.claims[0][0]
        except IndexError:
            return math.inf

    def add(self, claims: Iterable[tuple[Action, Action]]) -> None:
        late_at = time.monotonic() + LATEST_SECONDS
        self.claims.extend([(late_at, start, give_back) for start, give_back in claims])
        self._half = len(self.claims) // 2

    def pause(self) -> None:
        """Other work has come, which needs real slots and must not wait for them."""
        self._not_before = time.monotonic() + LATEST_SECONDS

    def take(self) -> Action | None:
        """What starts the next one, unless that is late."""
        try:
            late_at, start, give_back = self.claims.popleft()
        except IndexError:
            return None
        if time.monotonic() < late_at:
            return start
        give_back()
        self.give_back()
        return None

    def give_back(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.claims.popleft()[2]()
                self.pause()
