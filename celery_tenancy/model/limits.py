"""The limits that a task declares, and ``RetryAfter``."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from email.utils import parsedate_to_datetime
from numbers import Real
from typing import Any

from celery.utils.time import maybe_make_aware

from .errors import ConfigurationError, Interruption, InvalidTask
from .rates import Rate, RateText, parse_rate
from .tenants import is_encodable, key_text
from .text import Duration, brief, duration_of, number, seconds, whole_number

Source = str | Callable[..., Any]

LONGEST_NAME = 256
LONGEST_GROUP = 4096
MOST_COST = 1e15


def limit_name(name: object, what: str = "A limit's name") -> str:
    if not isinstance(name, str) or not name.strip() or len(name) > LONGEST_NAME or not name.isprintable():
        raise ConfigurationError(f"{what} must be 1 to {LONGEST_NAME} printable characters, not {brief(name)}.")
    return name.strip()


def group_key(what: str, value: object) -> str:
    """One spelling for a group, whether a task or a limiter names it. Errors never show the value."""
    if isinstance(value, (tuple, list)) and value:
        parts = [group_key(what, part) for part in value]
        return parts[0] if len(parts) == 1 else json.dumps(parts, ensure_ascii=False)
    text = key_text(value)
    if value is None or text == "":
        raise InvalidTask(f"{what}: the group is missing ({value!r}).")
    if text is None or not is_encodable(text):
        raise InvalidTask(f"{what}: a group must be text, an integer or a UUID, not {type(value).__name__}.")
    if len(text) > LONGEST_GROUP:
        raise InvalidTask(f"{what}: the group is {len(text)} characters long; the limit is {LONGEST_GROUP}.")
    return text


def checked_cost(what: str, value: object, rate: Rate | None = None, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, (Real, Decimal)):
        raise InvalidTask(f"{what}: the cost must be a number, not {type(value).__name__} {brief(value)}.")
    cost = math.inf if isinstance(value, int) and value.bit_length() > 1000 else float(value)
    if not 0 <= cost < math.inf:
        raise InvalidTask(f"{what}: the cost must be finite and not negative or NaN, but it is {cost}.")
    if cost > most:
        raise InvalidTask(f"{what}: the cost is {cost:g}; the limit is {most:g}.")
    if rate and cost > rate.largest_cost:
        raise InvalidTask(f"{what}: a cost of {cost:.15g} can never fit in {rate}.")
    return cost


def sources(by: Source | tuple[Source, ...] | None) -> tuple[Source, ...]:
    given: tuple[Source, ...] = () if by is None else tuple(by) if isinstance(by, (tuple, list)) else (by,)
    for source in given:
        if not (isinstance(source, str) or callable(source)):
            raise ConfigurationError(f"by must be an argument's name or a function, not {brief(source)}.")
    return given


class Limit:
    """What the two kinds of limit have in common."""

    cost: float | Source = 1
    allowance: Rate | int

    def __init__(self, by: Source | tuple[Source, ...] | None, name: str | None) -> None:
        self.name = None if name is None else limit_name(name)
        self.by = sources(by)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.allowance)!r}, name={self.name!r})"


class RateLimit(Limit):
    """Limits how fast tasks start, across all workers.

    ``by`` splits the tasks into groups that have a budget each, and each start spends ``cost`` of it.
    """

    allowance: Rate

    def __init__(
        self,
        rate: RateText,
        by: Source | tuple[Source, ...] | None = None,
        *,
        name: str | None = None,
        cost: float | Source = 1,
        algorithm: str = "sliding",
        burst: float | None = None,
    ) -> None:
        super().__init__(by, name)
        self.allowance = parse_rate("RateLimit", rate, algorithm, burst)
        if isinstance(cost, str) or callable(cost):
            self.cost = cost
        else:
            self.cost = number(f"The cost of RateLimit({self.allowance})", cost, 0, self.allowance.largest_cost)


class ConcurrencyLimit(Limit):
    """At most ``limit`` tasks running at once, on all workers, for each group that ``by`` tells apart."""

    allowance: int

    def __init__(self, limit: int, by: Source | tuple[Source, ...] | None = None, *, name: str | None = None) -> None:
        super().__init__(by, name)
        self.allowance = whole_number("ConcurrencyLimit", limit)


def _seconds_until(when: object) -> float | None:
    if isinstance(when, bytes):
        when = when.decode("latin-1")
    if (duration := duration_of(when)) is not None:
        return duration
    if isinstance(when, str):
        try:
            when = parsedate_to_datetime(when)
        except (ValueError, OverflowError):
            return None
    # Without a zone it is UTC, in HTTP and for Celery's eta alike.
    return maybe_make_aware(when).timestamp() - time.time() if isinstance(when, datetime) else None


class RetryAfter(Interruption):
    """Raise it to wait without spending a retry. With ``limit``, the limit's whole group waits.

    ``countdown`` is a duration, a ``datetime``, or the value of a ``Retry-After`` header. A time gone by means now.
    """

    def __init__(self, countdown: Duration | datetime | bytes, limit: Limit | str | None = None) -> None:
        wait = _seconds_until(countdown)
        self.countdown = seconds("RetryAfter", countdown if wait is None else max(wait, 0.0))
        self.limit = limit
        super().__init__(self.countdown)


@dataclass(frozen=True)
class Decision:
    """A limiter's answer. It is true if the cost was, or would be, acquired. Times are in seconds."""

    acquired: bool
    remaining: float
    retry_after: float
    reset_in: float

    def __bool__(self) -> bool:
        return self.acquired
