"""How one worker shares itself between the queues it serves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..model.settings import STRICT, WEIGHTED

# The most turns that a queue can have in hand. Some is needed, or refunds would be lost.
CREDIT = 4


@dataclass
class _Share:
    clock: float = 0
    estimate: float = 10
    weight: float = 1


class Shares:
    """Each queue has a clock that advances by the milliseconds it uses, over its weight."""

    def __init__(self, scheduling: str) -> None:
        self._scheduling = scheduling
        self._shares: defaultdict[str, _Share] = defaultdict(_Share)
        self._floor = 0.0

    def weigh(self, queue: str, weight: float) -> None:
        self._shares[queue].weight = weight

    def stride(self, queue: str) -> float:
        share = self._shares[queue]
        return share.estimate / share.weight if self._scheduling == WEIGHTED else 1

    def clock(self, queue: str) -> float:
        credit = CREDIT * self.stride(queue) if self._scheduling == WEIGHTED else 0
        return max(self._shares[queue].clock, self._floor - credit)

    def next_of(self, queues: Iterable[str]) -> str:
        if self._scheduling == STRICT:
            return min(queues, key=lambda queue: (-self._shares[queue].weight, self.clock(queue)))
        return min(queues, key=self.clock)

    def charge(self, queue: str) -> float:
        """Charges one task at its estimate, and returns that."""
        share, clock = self._shares[queue], self.clock(queue)
        self._floor = max(self._floor, clock)
        share.clock = clock + self.stride(queue)
        return share.estimate

    def correct(self, queue: str, estimate: float, runtime: float | None) -> None:
        """A runtime of None means that the task did not start."""
        share = self._shares[queue]
        if self._scheduling == WEIGHTED:
            share.clock += ((runtime or 0) - estimate) / share.weight
        if runtime is not None:
            share.estimate += (max(runtime, 0.05) - share.estimate) / 8

    def forgive(self) -> None:
        """Call when a slot found no work: nobody owes for time that no other queue wanted."""
        for share in self._shares.values():
            share.clock = self._floor
