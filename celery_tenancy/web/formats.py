"""How values look on a page."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from markupsafe import Markup

from ..model.references import reference
from ..model.text import counted, printable, span

REASONS = {
    "queued": "a free worker",
    "countdown": "its countdown",
    "rate-limit": "a rate limit",
    "concurrency": "a concurrency limit",
    "retry-after": "a RetryAfter",
    "paused": "a pause to end",
    "no-worker": "a worker that serves it",
    "ordered": "an earlier task",
    "unique": "a task with its key",
    "debounce": "sends to stop",
}


def as_text(value: object) -> object:
    """Spells out control characters, which could hide or reorder the text around them. Escaping comes after."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return printable(value)
    return "" if value is None else value


def amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == round(value) else f"{value:.1f}"


def duration(seconds: float | None) -> str:
    if not seconds:
        return "–"
    return f"{max(seconds * 1000, 1):.0f} ms" if seconds < 1 else span(seconds)


def moment(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S}"


FILTERS: dict[str, Callable[..., Any]] = {
    "after": lambda at, seconds: at + timedelta(seconds=seconds),
    "amount": amount,
    "counted": counted,
    "duration": duration,
    "moment": moment,
    "percent": lambda part: f"{part:.0%}",
    "reference": reference,
    "reason": lambda reason: REASONS.get(reason, reason),
}
