"""The overview's figures and charts, worked out from ``Tenancy.activity``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from ..model.history import Histogram, Timings
from .formats import amount, duration

COLOURS, FEWEST_COLUMNS = 6, 12


class Period(NamedTuple):
    since: str
    by: str
    step: timedelta
    steps: int


PERIODS = {
    "hour": Period("1h", "minute", timedelta(minutes=1), 60),
    "day": Period("1d", "hour", timedelta(hours=1), 24),
}


@dataclass
class Totals:
    starts: int = 0
    failures: int = 0
    worker_wait: Histogram = field(default_factory=Histogram)
    limit_wait: Histogram = field(default_factory=Histogram)
    run: Histogram = field(default_factory=Histogram)

    def add(self, row: Timings) -> None:
        self.starts += row.starts
        self.failures += row.failures
        self.worker_wait += row.worker_wait
        self.limit_wait += row.limit_wait
        self.run += row.run


class Mark(NamedTuple):
    """Heights are in hundredths of the chart's."""

    column: int
    bottom: float
    height: float
    colour: int
    label: str


class Chart(NamedTuple):
    title: str
    top: str
    marks: list[Mark]
    #: Waits do not add up, so each tier's is a tick at its own height.
    stacked: bool


class Activity:
    def __init__(self, rows: Sequence[Timings], period: Period, now: datetime, tiers: Iterable[str]) -> None:
        self.period = period
        self.tiers = {tier: Totals() for tier in (*tiers, *sorted(row.tier for row in rows))}
        self.colours = {tier: index % COLOURS for index, tier in enumerate(self.tiers)}
        self._cells: dict[tuple[int, str], Totals] = {}
        self._times: dict[int, datetime] = {}
        for row in rows:
            column = period.steps - 1 - (now - (row.at or now)) // period.step
            self.tiers[row.tier].add(row)
            if 0 <= column < period.steps:
                self._cells.setdefault((column, row.tier), Totals()).add(row)
                self._times[column] = row.at or now
        # A fleet that has only just started would have a sliver at the right edge.
        self.first_column = min([*self._times, period.steps - FEWEST_COLUMNS])
        self.columns = period.steps - self.first_column
        self.starts = sum(each.starts for each in self.tiers.values())
        self.failures = sum(each.failures for each in self.tiers.values())

    def _chart(self, title: str, read: Callable[[Totals], float | None], *, stacked: bool) -> Chart:
        shown, marks, tops = amount if stacked else duration, [], dict.fromkeys(self._times, 0.0)
        for (column, tier), cell in sorted(self._cells.items(), key=lambda each: self.colours[each[0][1]]):
            if value := read(cell):
                bottom = tops[column] if stacked else 0
                tops[column] = max(tops[column], bottom + value)
                label = f"{self._times[column]:%H:%M} UTC, {tier or 'no tier'}: {shown(value)}"
                marks.append(Mark(column, bottom, value, self.colours[tier], label))
        top = max(tops.values(), default=0)
        scaled = [
            mark._replace(bottom=round(100 * mark.bottom / top, 2), height=round(100 * mark.height / top, 2))
            for mark in marks
        ]
        return Chart(title, shown(top) if top else "", scaled, stacked)

    def charts(self) -> list[Chart]:
        return [
            self._chart(f"Starts per {self.period.by}", lambda cell: cell.starts, stacked=True),
            self._chart(f"Failures per {self.period.by}", lambda cell: cell.failures, stacked=True),
            self._chart("Wait for a worker, p95", lambda cell: cell.worker_wait.quantile(0.95), stacked=False),
        ]
