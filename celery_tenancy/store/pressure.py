"""Finding tenants with bounded work, and reading how full limits are."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ..model.errors import ConfigurationError
from ..model.pressure import LimitLevel
from ..model.rates import Rate
from ..model.text import brief, shorten
from . import reports
from .connection import Store, pages
from .policy import loaded_rate, stored_allowance

#: One search looks at no more tenants than the product of these.
MOST_SCANS, TENANTS_A_SCAN = 60, 2000


def _pattern(text: str) -> str:
    """Redis matches bytes, so only ASCII letters can match in either case."""
    parts = (
        f"[{char.lower()}{char.upper()}]"
        if char.isascii() and char.isalpha()
        else re.sub(r"[*?[\]\\]", r"\\\g<0>", char)
        for char in text
    )
    return f"*{''.join(parts)}*"


def search_tenants(store: Store, text: str, limit: int, after: str | None) -> tuple[list[str], str | None]:
    """A position is a scan's cursor, and how many of its matches were already given."""
    position = re.fullmatch(r"([0-9]{1,19})-([0-9]{1,9})", after or "0-0")
    if not position:
        raise ConfigurationError(f"after must be the `next` of an earlier page, not {brief(after)}.")
    cursor, skip = int(position[1]), int(position[2])
    found: list[str] = []
    with store.client() as client:
        for _ in range(MOST_SCANS):
            following, rows = client.zscan(f"{store.prefix}busiest", cursor, _pattern(text), TENANTS_A_SCAN)
            matches, room = sorted(member.decode() for member, _ in rows)[skip:], limit - len(found)
            found += matches[:room]
            if len(matches) > room:
                return found, f"{cursor}-{skip + room}"
            if not following:
                return found, None
            cursor, skip = following, 0
    return found, f"{cursor}-0"


def longest_waiting(store: Store, limit: int) -> list[str]:
    # A tenant may have many of the oldest lanes.
    rows = (row for page in pages(reports.queue_names(store)) for row in store.call("manage/oldest", (page, 5 * limit)))
    return list(dict.fromkeys(tenant for _, tenant in sorted(rows)))[:limit]


def levels(store: Store, tenant: str | None, declared: Mapping[str, Rate | int]) -> Iterator[LimitLevel]:
    request = (tenant or False, {name: stored_allowance(allowance) for name, allowance in declared.items()})
    for row in store.call("manage/levels", request):
        name, group, own = row["name"], shorten(row["group"]) if "group" in row else None, "own" in row
        if "cap" in row:
            yield LimitLevel(name, group, f"{row['cap']:,} at once", row["used"], row["cap"], own)
        if "rate" in row:
            rate = loaded_rate(row["rate"])
            for window, left in zip(rate.windows, row["left"], strict=True):
                capacity = rate.burst if rate.algorithm == "smooth" and not window.is_month else window.limit
                yield LimitLevel(name, group, str(window), capacity - left, capacity, own)
