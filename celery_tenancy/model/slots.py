"""Slot arithmetic: which keys a slot owns, and which slot is due."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import UUID

from .errors import ConfigurationError
from .tenants import key_text
from .text import brief, choose, seconds

CYCLES = {"hour": 3600, "day": 86400, "week": 604800}
MOST_SLOTS = 1_000_000
RETRIES = 3
FAILURES_KEPT = 100


def item_key(key: object) -> bytes:
    """The one spelling of a key. ``owns`` hashes it, so it can never change."""
    text = key_text(key)
    if text is not None:
        return text.encode("utf-8", "surrogatepass")
    if isinstance(key, bytes):
        return key
    if isinstance(key, tuple):
        return b"".join(b"%d:%b" % (len(part), part) for part in map(item_key, key))
    raise TypeError(f"A key must be text, bytes, an integer, a UUID or a tuple of them, not {brief(key)}.")


@dataclass
class Slot:
    """One of the ``total`` parts of a cycle. ``index`` and ``cycle_number`` count from 0."""

    index: int
    total: int
    cycle_number: int = 0
    #: Items processed in this cycle so far.
    processed: int = 0

    def owns(self, key: object) -> bool:
        """Whether the item with this key belongs to this slot. Each key belongs to exactly one slot."""
        digest = hashlib.blake2b(item_key(key), digest_size=8).digest()
        return int.from_bytes(digest, "big") % self.total == self.index

    def range(self, low: int, high: int) -> tuple[int, int]:
        """This slot's part of ``low <= key < high``, as ``(start, stop)`` with ``stop`` left out."""
        if high < low:
            raise ValueError(f"range needs low <= high, not {low} and {high}.")
        span = high - low
        return low + span * self.index // self.total, low + span * (self.index + 1) // self.total

    def uuid_range(self) -> tuple[UUID, UUID]:
        """This slot's part of all UUIDs, as ``(start, stop)`` with ``stop`` left out."""
        start, stop = self.range(0, 2**128 - 1)
        return UUID(int=start), UUID(int=stop)


@dataclass(frozen=True)
class Timetable:
    total: int
    #: Milliseconds from one slot to the next.
    every: int


def _nearest_divisor(cycle: int, every: float) -> str:
    step = 1000 if cycle % 1000 == 0 and every >= 1000 else 1
    units = cycle // step
    small = [each for each in range(1, math.isqrt(units) + 1) if units % each == 0]
    fitting = [each * step for each in small + [units // each for each in small] if units // each <= MOST_SLOTS]
    best = min(fitting, key=lambda each: abs(each - every))
    unit, size = ("minutes", 60_000) if best % 60_000 == 0 else ("seconds", 1000)
    return f"Try every = timedelta({unit}={best / size:.10g})."


def timetable(what: str, cycle: object, every: object) -> Timetable:
    if isinstance(cycle, str):
        cycle = CYCLES[choose(f"{what}: cycle (hour, day, week or a duration)", cycle, CYCLES)]
    length = round(seconds(f"{what}: cycle", cycle, least=0.001) * 1000)
    amount = every.total_seconds() if isinstance(every, timedelta) else every
    if isinstance(amount, bool) or not isinstance(amount, (int, float)) or not 0 < amount < math.inf:
        fault, step = f"must be positive seconds or a timedelta, not {brief(every)}", length / 288
    else:
        step = amount * 1000
        if step > length:
            fault = f"({amount:g} s) is longer than the cycle ({length / 1000:g} s)"
        elif step < 1 or abs(step - round(step)) > 1e-6 or length % round(step):
            fault = f"({amount:g} s) does not divide the cycle ({length / 1000:g} s)"
        elif length / step > MOST_SLOTS:
            fault = f"({amount:g} s) makes more than {MOST_SLOTS} slots"
        else:
            return Timetable(length // round(step), round(step))
    raise ConfigurationError(f"{what}: every {fault}. {_nearest_divisor(length, step)}")


@dataclass
class Failure:
    index: int
    total: int
    cycle_number: int
    tries: int = 0
    error: str = ""
    #: A pass over it died, so later ones note each item before they start it.
    has_died: bool = False
    #: The keys, in hex, of the items that were under way at a death. They go last, the latest last of all.
    suspects: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.cycle_number}.{self.index}"


@dataclass
class Progress:
    """Where a processor stands. A cycle keeps the timetable that it began with."""

    total: int
    every: int
    #: When the slot at ``index`` is due, by Redis's clock.
    due: int
    index: int = 0
    cycle_number: int = 0
    processed: int = 0
    #: A ``run_once`` pass has run its last slot; it is finished once its retries are over.
    passed: bool = False
    finished: bool = False
    retrying: list[Failure] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    #: The label of the slot whose pass has begun and not ended, and the key of the item that it last noted.
    under_way: str = ""
    item_under_way: str = ""

    @property
    def label(self) -> str:
        return f"{self.cycle_number}.{self.index}"

    def limit_arrears(self, now: int) -> None:
        """However long the gap, at most one cycle's worth of slots is owed."""
        self.due = max(self.due, now - (self.total - 1) * self.every - self.every // 2)

    def advance(self, current: Timetable, run_once: bool) -> None:
        self.due += self.every
        self.index += 1
        if self.index < self.total:
            return
        if run_once:
            self.passed = True
        else:
            self.index, self.cycle_number, self.processed = 0, self.cycle_number + 1, 0
            self.total, self.every = current.total, current.every

    def record(self, failure: Failure) -> list[Failure]:
        """Files a slot that failed. Returns the old failures that it pushes out."""
        if failure.tries <= RETRIES:
            self.retrying.append(failure)
            return []
        self.failed.append(failure)
        dropped, self.failed = self.failed[:-FAILURES_KEPT], self.failed[-FAILURES_KEPT:]
        return dropped
