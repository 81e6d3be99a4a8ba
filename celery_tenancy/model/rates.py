"""Rates, as people write them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from .errors import ConfigurationError
from .text import LONGEST_DURATION, NUMBER, UNITS, brief, choose, number

RateText = str | float | Sequence[str | float]

ALGORITHMS = ("sliding", "fixed", "smooth")
MOST_WINDOWS = 16

_RATE = re.compile(rf"({NUMBER})(?:\s*(?:/|per)\s*({NUMBER})?\s*([a-z]+))?")


@dataclass(frozen=True)
class Window:
    limit: int
    seconds: float
    #: A calendar month in UTC, whatever ``seconds`` says.
    is_month: bool = False

    def __str__(self) -> str:
        if self.is_month:
            return f"{self.limit}/month"
        for unit in "dhms":
            count = self.seconds / UNITS[unit]
            if count.is_integer():
                return f"{self.limit}/{int(count) if count > 1 else ''}{unit}"
        return f"{self.limit}/{self.seconds:g}s"


@dataclass(frozen=True)
class Rate:
    """Windows that all hold, and how they are counted."""

    windows: tuple[Window, ...]
    algorithm: str = "sliding"
    burst: float = 1

    def __str__(self) -> str:
        return ", ".join(map(str, self.windows))

    @property
    def largest_cost(self) -> int:
        return min(window.limit for window in self.windows)


def _parse_window(what: str, text: object) -> Window:
    found = _RATE.fullmatch(str(text).strip().lower()) if len(str(text)) < 100 else None
    if found and found[3] in ("mo", "month", "months"):
        if float(found[2] or 1) != 1 or not 1 <= float(found[1]) <= 1e15:
            raise ConfigurationError(f"{what}: {brief(text)} must allow from 1 to 1e15 in one calendar month.")
        return Window(math.floor(float(found[1])), 30 * UNITS["d"], is_month=True)
    # A number is per second, as in Celery. Text without a unit has more likely lost one.
    if not found or (found[3] not in UNITS and (found[3] or isinstance(text, str))):
        raise ConfigurationError(
            f"{what}: {brief(text)} is not a rate. Write one like '10/s', '100/5m' or '1000 per day'."
        )
    amount, length = float(found[1]), float(found[2] or 1) * UNITS[found[3] or "s"]
    if not (0 < amount <= 1e15 and length > 0):
        raise ConfigurationError(f"{what}: {brief(text)} must allow more than nothing, and at most 1e15, in some time.")
    # Only whole tasks start, so 0.5/s is one in two seconds.
    limit = max(math.floor(amount), 1)
    window = Window(limit, length if limit == amount else round(length * limit / amount, 6))
    if not 0.001 <= window.seconds <= LONGEST_DURATION:
        raise ConfigurationError(f"{what}: the period of {brief(text)} must be from 1 ms to 10 years.")
    return window


def parse_rate(what: str, value: object, algorithm: str = "sliding", burst: float | None = None) -> Rate:
    given = value if isinstance(value, (list, tuple, set, frozenset)) else [value]
    texts = [text for each in given for text in (each.split(",") if isinstance(each, str) else [each])]
    if not 1 <= len(texts) <= MOST_WINDOWS:
        raise ConfigurationError(f"{what} needs from 1 to {MOST_WINDOWS} rates, not {len(texts)}.")
    algorithm = choose(f"{what}: algorithm", algorithm, ALGORITHMS)
    if burst is not None and algorithm != "smooth":
        raise ConfigurationError(f"{what}: burst needs algorithm='smooth'.")
    strictest: dict[tuple[float, bool], Window] = {}
    for window in sorted((_parse_window(what, text) for text in texts), key=lambda each: (each.seconds, each.limit)):
        strictest.setdefault((window.seconds, window.is_month), window)
    return Rate(tuple(strictest.values()), algorithm, 1 if burst is None else number(f"{what}: burst", burst, 1, 1e15))


def parse_celery_rate(what: str, value: object) -> Rate | None:
    """Celery's own ``rate_limit``: evenly spaced, and off when it is zero."""
    if not value or re.fullmatch(r"\s*[0.]+\s*(/.*)?", str(value)):
        return None
    return parse_rate(what, f"{value}/s" if re.fullmatch(NUMBER, str(value)) else value, "smooth")
