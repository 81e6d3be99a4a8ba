"""When a rate's window has room, worked out from the manual's description of each algorithm.

Each gives two answers. A start before the earliest breaks the limit. From the latest on, the window is surely open:
that allows for the 1.5% by which it is lengthened, and for merged entries.
"""

import math
from bisect import insort
from collections import Counter

from .scenario import EPOCH

EARLIEST, LATEST = 0, 1
#: A smooth rate makes up for a start that came this late.
CATCH_UP = 5


def lengthened(period):
    return period + min(period * 0.015, 100)


def longest(period):
    return lengthened(period) + period / 256


class Window:
    """What sliding and fixed windows share: an overrun is a debt, which takes as many further windows as it needs."""

    def __init__(self, period):
        self.period = period
        #: Each run's start, and what it is known to have cost.
        self._spent, self._has_overrun = [], False
        self._debt, self._debt_since, self._least, self._most = 0, -math.inf, math.inf, 0

    def _debt_ends(self):
        return self._debt_since + (1 + math.ceil(self._debt / self._least)) * longest(self.period)

    def _paid_at(self, cost):
        """From any start on, each window that has begun allows one limit's worth."""
        opens = 0
        for at, spent in reversed(self._spent):
            cost += spent
            if cost > self._most:
                opens = max(opens, self._began(at) + (math.ceil(cost / self._most) - 1) * self.period)
        return opens

    def opens_at(self, limit, burst, cost, bound):
        self._least, self._most = min(self._least, limit), max(self._most, limit)
        opens = self._has_room_at(limit, cost, bound)
        if not self._has_overrun:
            return opens
        return max(opens, self._debt_ends() if bound == LATEST else self._paid_at(cost))

    def charge(self, limit, cost, now):
        self._least, self._most = min(self._least, limit), max(self._most, limit)
        self._spent.append((now, cost))
        for bound in (EARLIEST, LATEST):
            self._add(cost, now, bound)

    def correct(self, limit, estimate, true, charged_at, now):
        self._least, self._most = min(self._least, limit), max(self._most, limit)
        if estimate:
            self._spent.remove((charged_at, estimate))
        insort(self._spent, (charged_at, true))
        amount, is_in_debt = true - estimate, now < self._debt_ends()
        self._add(amount, charged_at, EARLIEST)
        if amount > 0:
            self._has_overrun = True
            if is_in_debt:
                paid = self._least * math.floor((now - self._debt_since) / longest(self.period))
                self._debt, self._debt_since = max(self._debt - paid, 0) + amount, now
            elif self._has_room_at(limit, amount, LATEST) > now:
                self._debt, self._debt_since = amount, now
            self._add(amount, now, LATEST)
        elif not is_in_debt:
            self._add(amount, charged_at, LATEST)


class Sliding(Window):
    def __init__(self, period):
        super().__init__(period)
        self._lengths, self._charges = (period, longest(period)), (Counter(), Counter())

    def reserve(self, at):
        self._add(1, at, LATEST)

    def _began(self, at):
        return at

    def _add(self, amount, at, bound):
        self._charges[bound][at] += amount

    def _has_room_at(self, limit, cost, bound):
        for at, spent in sorted(self._charges[bound].items(), reverse=True):
            cost += spent
            if cost > limit:
                return at + self._lengths[bound]
        return 0


class Fixed(Window):
    def __init__(self, period):
        super().__init__(period)
        #: By the window's beginning.
        self._used = (Counter(), Counter())

    def _began(self, at):
        return at - (EPOCH + at) % self.period

    def _add(self, amount, at, bound):
        self._used[bound][self._began(at)] += amount

    def _has_room_at(self, limit, cost, bound):
        began = max(self._used[bound], default=0)
        return began + self.period if self._used[bound][began] + cost > limit else 0


class Smooth:
    """A bucket that drains. Since its last charge it has drained at the old limit's pace, or the new one's."""

    def __init__(self, period):
        self.period, self.levels, self.at, self.limit = period, None, 0, None

    def _spacing(self, limit, bound):
        return lengthened(self.period) / min(limit, self.limit) if bound else self.period / max(limit, self.limit)

    def opens_at(self, limit, burst, cost, bound):
        if self.levels is None:
            return 0
        return self.at + (self.levels[bound] - max(burst - cost, 0)) * self._spacing(limit, bound)

    def _drain(self, limit, now):
        before, self.limit = self.levels or (0, 0), self.limit or limit
        fast, slow = self._spacing(limit, EARLIEST), self._spacing(limit, LATEST)
        self.levels = (
            max(before[EARLIEST] - (now - self.at) / fast, min(before[EARLIEST], -CATCH_UP / fast)),
            max(before[LATEST] - (now - self.at) / slow, 0),
        )
        self.at, self.limit = now, limit
        return self.levels

    def charge(self, limit, cost, now):
        self.levels = tuple(level + cost for level in self._drain(limit, now))

    def correct(self, limit, estimate, true, charged_at, now):
        """A refund may leave as much credit as the run was charged."""
        (least, most), amount = self._drain(limit, now), true - estimate
        self.levels = max(least + amount, min(least, -estimate)), max(most + amount, 0)


ALGORITHMS = {"sliding": Sliding, "fixed": Fixed, "smooth": Smooth}
