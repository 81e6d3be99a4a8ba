"""The commands that only look."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

import click

from ...model.errors import NotFound, StoreUnavailable
from ..tenancy import Tenancy
from .common import BAD_INPUT, PROBLEM, Failure, answer, json_option, open_tenancy, show, tenancy

TENANTS_A_PAGE = 50


def _overview(api: Tenancy, top: int, tenant: str | None, queue: str | None) -> dict[str, Any]:
    return {
        "queues": api.queues() if queue is None else [api.queue(queue)],
        "tenants": api.tenants(top) if tenant is None else [api.tenant(tenant)],
    }


@tenancy.command()
@click.option("--watch", is_flag=True, help="Keep the view up to date, until Ctrl-C.")
@click.option("--interval", type=click.FloatRange(min=0.1), default=1.0, help="Seconds between updates.")
@click.option("--top", type=click.IntRange(min=1), default=10, help="How many of the busiest tenants to show.")
@click.option("--tenant", help="Show this tenant instead of the busiest.")
@click.option("--queue", help="Show only this queue.")
@json_option
def status(watch: bool, interval: float, top: int, tenant: str | None, queue: str | None, as_json: bool) -> None:
    """Show what waits and why, and what runs."""
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    from . import tables

    api, console = open_tenancy(), Console()

    def view() -> Group:
        seen = _overview(api, top + 1, tenant, queue)
        more = [Text("There are more: see `tenants`, or add --top.", "dim")] if len(seen["tenants"]) > top else []
        return Group(tables.queues(seen["queues"], console), "", tables.tenants(seen["tenants"][:top], console), *more)

    def live_view() -> Group:
        footer = Text(f"{time.strftime('%H:%M:%S')}  Ctrl-C to quit", "dim")
        try:
            return Group(view(), "", footer)
        except StoreUnavailable as error:
            return Group(Text(str(error), "red"), "", footer)

    if watch and as_json:
        raise Failure("--watch draws a table, so it cannot go with --json.", BAD_INPUT)
    if as_json:
        answer(True, _overview(api, top, tenant, queue))
    elif not watch:
        console.print(view())
    else:
        with (
            contextlib.suppress(KeyboardInterrupt),
            Live(console=console, auto_refresh=False, screen=console.is_terminal) as live,
        ):
            while True:
                live.update(live_view(), refresh=True) if console.is_terminal else console.print(live_view(), "")
                time.sleep(interval)


@tenancy.command()
@json_option
def queues(as_json: bool) -> None:
    """List the queues."""
    infos = open_tenancy().queues()
    show("queues", infos, as_json)


@tenancy.command()
@click.option("--limit", type=click.IntRange(min=1), help=f"How many. [default: {TENANTS_A_PAGE}; all with --json]")
@click.option("--offset", type=click.IntRange(min=0), default=0, help="How many to skip.")
@json_option
def tenants(limit: int | None, offset: int, as_json: bool) -> None:
    """List the tenants, the busiest first."""
    if as_json:
        answer(True, open_tenancy().tenants(limit, offset))
        return
    limit = limit or TENANTS_A_PAGE
    infos = open_tenancy().tenants(limit + 1, offset)
    show("tenants", infos[:limit])
    if len(infos) > limit:
        click.echo(f"There are more: add --offset {offset + limit}.")


@tenancy.command()
@click.argument("task_id")
@json_option
def why(task_id: str, as_json: bool) -> None:
    """Say where one task is, and why it waits."""
    task = open_tenancy().status(task_id.strip())
    if task is None:
        raise NotFound(f"Task {task_id!r} is unknown: it was not sent, or its record has been dropped.")
    owner = f" of tenant {task.tenant!r}" if task.tenant else ""
    answer(as_json, task, f"{task.task}{owner} is {task.describe()}.")


@tenancy.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check Redis, workers, policies and beat. Exits with 1 if it finds an error."""
    found = open_tenancy().doctor()
    show("findings", found, as_json)
    if any(finding.level == "error" for finding in found):
        raise click.exceptions.Exit(PROBLEM)


@tenancy.command()
@click.option("--port", type=click.IntRange(1, 65535), help="Serve on this port, instead of printing once.")
@click.option("--address", default="127.0.0.1", show_default=True, help="The address to serve on.")
@click.option("--tenants", type=click.IntRange(0, 1000), default=20, help="How many tenants get a label.")
@json_option
def metrics(port: int | None, address: str, tenants: int, as_json: bool) -> None:
    """Print or serve Prometheus metrics."""
    try:
        import prometheus_client
    except ImportError as error:
        raise Failure("Metrics need the 'metrics' extra: pip install prometheus_client", PROBLEM) from error
    from ..metrics import TenancyCollector

    registry = prometheus_client.CollectorRegistry()
    registry.register(TenancyCollector(open_tenancy().app, tenants))
    if as_json:
        samples = [sample for family in registry.collect() for sample in family.samples]
        answer(True, [{"name": each.name, "labels": each.labels, "value": each.value} for each in samples])
        return
    text = prometheus_client.generate_latest(registry).decode()
    if port is None:
        click.echo(text, nl=False)
        return
    try:
        prometheus_client.start_http_server(port, address, registry)
    except OSError as error:
        raise Failure(f"Cannot serve on {address}:{port}: {error}", PROBLEM) from error
    click.echo(f"Serving metrics on http://{address}:{port}/metrics")
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
