"""The reports, drawn for a terminal. Every cell is plain text, so a tenant's id cannot act as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from ...model.history import Action, FailedTask, FailureGroup, TaskInfo, Usage
from ...model.references import reference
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
        if finding.remedy:
            table.add_row(Text("" if finding.level == "info" else "fix", "dim"), _cell(finding.remedy))
    is_well = all(finding.level == "info" for finding in found)
    return Group(*[Text("Nothing is wrong.", style="green")] * is_well, *[table] * bool(found))


def _when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"


def _arguments(info: TaskInfo | FailedTask) -> str:
    return " ".join(each for each in (info.argsrepr, info.kwargsrepr) if each not in (None, "()", "[]", "{}") and each)


def _entries(entries: Iterable[Sequence[object]], empty: str) -> RenderableType:
    """A heading line and indented details for each, never folded, so that an id or a path can be copied."""
    lines = [
        Text(("  " if index else "") + printable(line), "" if index else "bold", no_wrap=True, overflow="ignore")
        for entry in entries
        for index, line in enumerate(entry)
        if line
    ]
    return Group(*lines) if lines else Text(empty, style="dim")


def _heading(info: TaskInfo | FailedTask) -> str:
    return f"{info.id}  {info.task}" + (f"  tenant {info.tenant}" if info.tenant else "")


def tasks(infos: Sequence[TaskInfo], _console: Console) -> RenderableType:
    entries = [
        (_heading(info), f"sent {_when(info.sent_at)} UTC, {info.describe()}", _arguments(info)[:200]) for info in infos
    ]
    return _entries(entries, "No task matches.")


def _failure_lines(info: FailedTask) -> list[str]:
    error = f"{info.error}: {info.error_text}" if info.error_text else info.error
    return [
        _heading(info),
        f"failed {_when(info.failed_at)} UTC" + ", and holds its key" * info.holds_key,
        error,
        _arguments(info),
    ]


def failures(infos: Sequence[FailedTask], _console: Console) -> RenderableType:
    return _entries([[line[:200] for line in _failure_lines(info)] for info in infos], "No failure matches.")


def tracebacks(infos: Sequence[FailedTask], _console: Console) -> RenderableType:
    entries = [
        [*_failure_lines(info), f"reference {reference(info)}", *(info.traceback or "").splitlines()] for info in infos
    ]
    return _entries(entries, "")


def failure_groups(groups: Sequence[FailureGroup], console: Console) -> RenderableType:
    rows = [[group.error, group.task, group.queue, group.count] for group in groups]
    return _table(["Error", "Task", "Queue", ">Failures"], rows, console, "No failure matches.")


def usage(infos: Sequence[Usage], console: Console) -> RenderableType:
    rows = [
        [
            *(info.day, info.tenant, info.task, info.runs, info.failures, f"{info.seconds:,.1f}"),
            ", ".join(f"{name}={cost:,.12g}" for name, cost in sorted(info.costs.items())),
        ]
        for info in infos
    ]
    return _table(["Day", "Tenant", "Task", ">Runs", ">Failures", ">Seconds", "Costs"], rows, console, "No usage.")


def actions(infos: Sequence[Action], console: Console) -> RenderableType:
    rows = [
        [
            _when(info.at),
            info.user,
            info.action,
            info.tenant,
            ", ".join(f"{name}={value}" for name, value in sorted(info.details.items())),
        ]
        for info in infos
    ]
    return _table(["When (UTC)", "Who", "Action", "Tenant", "Details"], rows, console, "No action has been logged.")
