"""The commands for usage and the log of actions."""

from __future__ import annotations

import csv
import sys

import click

from ...model.history import Usage
from ...model.text import printable
from .common import (
    BAD_INPUT,
    Failure,
    json_option,
    open_tenancy,
    show,
    tenancy,
)


def _text_cell(text: str | None) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    cell = printable(text or "")
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _write_csv(rows: list[Usage]) -> None:
    limits, writer = sorted({name for row in rows for name in row.costs}), csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["tenant", "task", "day", "runs", "failures", "seconds", *(_text_cell(f"cost:{name}") for name in limits)]
    )
    for row in rows:
        figures = row.day, row.runs, row.failures, f"{row.seconds:.3f}", *(row.costs.get(name, 0) for name in limits)
        writer.writerow([_text_cell(row.tenant), _text_cell(row.task), *figures])


@tenancy.command()
@click.option("--tenant", help="Only this tenant.")
@click.option("--since", help="From this UTC day, such as 2027-01-01, or from this long ago, such as 30d.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def usage(tenant: str | None, since: str | None, as_csv: bool, as_json: bool) -> None:
    """Show what each tenant's tasks used, by UTC day."""
    if as_csv and as_json:
        raise Failure("Choose one of --csv and --json.", BAD_INPUT)
    rows = open_tenancy().usage(tenant, since=since)
    _write_csv(rows) if as_csv else show("usage", rows, as_json)


@tenancy.command()
@click.option("--tenant", help="Only those for this tenant.")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True, help="How many.")
@json_option
def actions(tenant: str | None, limit: int, as_json: bool) -> None:
    """Show what operators did, the newest first."""
    rows = open_tenancy().actions(limit, tenant=tenant)
    show("actions", rows, as_json)
