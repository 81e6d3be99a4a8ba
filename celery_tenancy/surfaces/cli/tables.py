"""The reports, drawn for a terminal. Every cell is plain text, so a tenant's id cannot act as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from ...model.reports import Finding, LimitInfo, QueueInfo, SlotInfo, TenantInfo
from ...model.text import printable, span

#: A terminal narrower than this gets fewer columns.
WIDE = 120


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, int):
        return Text(f"{value:,}", style="" if value else "dim")
    return Text("" if value is None else printable(value))


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]], console: Console, empty: str) -> RenderableType:
    """A heading that starts with > is aligned right, and one that ends with + needs a wide terminal."""
    shown = [index for index, name in enumerate(columns) if console.width >= WIDE or not name.endswith("+")]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in (columns[index] for index in shown):
        number = name.startswith(">")
        table.add_column(name.strip(">+"), justify="right" if number else "left", overflow="fold", no_wrap=number)
    for row in rows:
        table.add_row(*(_cell(row[index]) for index in shown))
    return table if table.row_count else Text(empty, style="dim")


def _flags(info: QueueInfo | TenantInfo, *more: str | None) -> Text:
    words = [word for word in ("paused" if info.paused else None, "draining" if info.draining else None, *more) if word]
    return Text(", ".join(dict.fromkeys(words)), style="" if words == ["queued"] else "yellow")


def queues(infos: Sequence[QueueInfo], console: Console) -> RenderableType:
    columns = ["Queue", ">Runnable", ">Held", ">Scheduled", ">Running", ">Oldest", ">Workers", "State"]
    rows = [
        [
            *(info.name, info.runnable, info.held, info.scheduled, info.running),
            span(info.oldest_wait) if info.waiting else "",
            info.workers,
            _flags(info, "no worker" if info.waiting and not info.workers else None),
        ]
        for info in infos
    ]
    causes = [
        Text(printable(f"{info.name} is paused because task {info.paused_by} failed."), style="yellow")
        for info in infos
        if info.paused_by
    ]
    return Group(_table(columns, rows, console, "No queues."), *causes)


def tenants(infos: Sequence[TenantInfo], console: Console) -> RenderableType:
    """The share is of the worker time that these tenants used lately, beside what their weights would give."""
    active = {info.id: info for info in infos if info.running or (info.waiting and not info.paused)}
    usage, weight = sum(info.usage for info in active.values()), sum(info.weight for info in active.values())
    columns = ["Tenant", "Tier", ">Weight+", ">Waiting", ">Scheduled+", ">Running", ">Oldest", ">Share/fair", "Why"]
    rows = [
        [
            *(info.id, info.tier, f"{info.weight:g}", info.waiting, info.scheduled, info.running),
            span(info.oldest_wait) if info.waiting else "",
            f"{info.usage / (usage or 1):.0%}/{info.weight / weight:.0%}" if info.id in active else "",
            _flags(info, info.reason or ("countdown" if info.scheduled else None)),
            info.describe_overrides(),
        ]
        for info in infos
    ]
    return _table([*columns, "Overrides+"], rows, console, "No tenant has work.")


def limits(infos: Sequence[LimitInfo], console: Console) -> RenderableType:
    rows = [[info.name, info.group, info.declared, info.override] for info in infos]
    return _table(["Limit", "Group", "Declared", "Set to"], rows, console, "No limits.")


def _slot_state(info: SlotInfo) -> str:
    states = {"finished": info.finished, "paused": info.paused, "running": info.running, "idle": info.started}
    return next((name for name, holds in states.items() if holds), "not started")


def slots(infos: Sequence[SlotInfo], console: Console) -> RenderableType:
    columns = ["Processor", "State", ">Slot", ">Cycle", ">Lag", ">Processed", ">Retrying", ">Failed"]
    rows = [
        [
            *(info.name, _slot_state(info), f"{info.index}/{info.total}", info.cycle_number, span(info.lag)),
            *(info.processed, len(info.retrying), len(info.failed)),
        ]
        for info in infos
    ]
    failures = [
        Text(printable(f"{info.name}: slot {each.index} of cycle {each.cycle_number} failed: {each.error}"), "yellow")
        for info in infos
        for each in info.failed[-5:]
    ]
    return Group(_table(columns, rows, console, "No slot processors."), *failures)


def findings(found: Sequence[Finding], _console: Console) -> RenderableType:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in found:
        table.add_row(Text(finding.level, "bold red" if finding.level == "error" else "yellow"), _cell(finding.problem))
        table.add_row(Text("fix", "dim"), _cell(finding.remedy))
    return table if found else Text("Nothing is wrong.", style="green")
