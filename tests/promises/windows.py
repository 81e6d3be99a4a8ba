"""When a rate's window has room, worked out from the manual's description of each algorithm.

Each gives two answers. A start before the earliest breaks the limit. From the latest on, the window is surely open:
that allows for the 1.5% by which it is lengthened, and for merged entries.
"""

from .scenario import EPOCH

EARLIEST, LATEST = 0, 1
#: A smooth rate makes up for a start that came this late.
CATCH_UP = 5


def lengthened(period):
    return period + min(period * 0.015, 100)


class Sliding:
    def __init__(self, period):
        self.lengths, self.charges = (period, lengthened(period) + period / 256), []

    def opens_at(self, limit, burst, cost, bound):
        for at, spent in reversed(self.charges):
            cost += spent
            if cost > limit:
                return at + self.lengths[bound]
        return 0

    def charge(self, limit, cost, now):
        self.charges.append((now, cost))


class Fixed:
    def __init__(self, period):
        self.period, self.ends, self.used = period, 0, 0

    def opens_at(self, limit, burst, cost, bound):
        return self.ends if self.used + cost > limit else 0

    def charge(self, limit, cost, now):
        if now >= self.ends:
            self.ends, self.used = now + self.period - (EPOCH + now) % self.period, 0
        self.used += cost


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

    def charge(self, limit, cost, now):
        before, self.limit = self.levels or (-1e9, -1e9), self.limit or limit
        fast, slow = self._spacing(limit, EARLIEST), self._spacing(limit, LATEST)
        self.levels = (
            max(before[EARLIEST] - (now - self.at) / fast, -CATCH_UP / fast) + cost,
            max(before[LATEST] - (now - self.at) / slow, 0) + cost,
        )
        self.at, self.limit = now, limit


ALGORITHMS = {"sliding": Sliding, "fixed": Fixed, "smooth": Smooth}
