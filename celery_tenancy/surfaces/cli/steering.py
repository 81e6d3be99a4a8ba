"""The commands that change something."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from ...model.errors import NotFound
from ...model.settings import OVERRIDABLE
from ...model.text import counted, plain
from ..tenancy import Tenancy
from .common import (
    BAD_INPUT,
    PROBLEM,
    Failure,
    answer,
    confirm,
    dry_run_option,
    duration,
    json_option,
    open_tenancy,
    progress_bar,
    scope_label,
    scope_options,
    show,
    tenancy,
    yes_option,
)


def _switch(action: Callable[..., None], done: str, summary: str) -> None:
    @tenancy.command(action.__name__, help=summary)
    @scope_options
    @json_option
    def command(as_json: bool, **scope: Any) -> None:
        label, api = scope_label(scope), open_tenancy()
        # No tenant is ever unknown, so its counts are what shows up a mistyped id.
        waiting = api.clear(**scope, dry_run=True)
        counts = f": {waiting:,} waiting, {api.count_running(**scope):,} running"
        action(api, **scope)
        answer(as_json, None, f"{done} {label}{counts}.")


_switch(Tenancy.pause, "Paused", "Start nothing more in a scope. Running tasks go on, and sends are accepted.")
_switch(Tenancy.resume, "Resumed", "End every pause and drain within a scope.")
_switch(Tenancy.drain, "Draining", "Refuse new sends, and finish the rest.")


def _cancel_scope(scope: dict[str, Any], yes: bool, as_json: bool, dry_run: bool, *, running: bool) -> None:
    label, api = scope_label(scope), open_tenancy()
    action, waiting = api.cancel_all if running else api.clear, api.clear(**scope, dry_run=True)
    if dry_run:
        count = action(**scope, dry_run=True)
    else:
        and_running = ", and abort those that run" if running else ""
        confirm(
            f"Cancel the {counted(waiting, 'waiting task')} of {label}{and_running}?", yes or not (waiting or running)
        )
        with progress_bar("Cancelling", waiting) as advance:
            count = action(**scope, progress=advance)
    answer(as_json, count, f"{'Would cancel' if dry_run else 'Cancelled'} {counted(count, 'task')} of {label}.")


@tenancy.command()
@scope_options
@dry_run_option
@yes_option
@json_option
def clear(yes: bool, as_json: bool, dry_run: bool, **scope: Any) -> None:
    """Cancel all that waits in a scope."""
    _cancel_scope(scope, yes, as_json, dry_run, running=False)


@tenancy.command()
@click.argument("task_id", required=False)
@scope_options
@dry_run_option
@yes_option
@json_option
def cancel(task_id: str | None, yes: bool, as_json: bool, dry_run: bool, **scope: Any) -> None:
    """Cancel one task, or all that waits and runs in a scope."""
    if (task_id is None) == all(name is None for name in scope.values()):
        raise Failure("Name a task's id, or a scope: any of --tenant, --queue and --task.", BAD_INPUT)
    if task_id is None:
        _cancel_scope(scope, yes, as_json, dry_run, running=True)
        return
    api, task_id = open_tenancy(), task_id.strip()
    status = api.status(task_id)
    if status is None:
        raise NotFound(f"Task {task_id!r} is unknown.")
    if not (api.task(task_id) if dry_run else api.cancel(task_id)):
        raise Failure(f"Task {task_id!r} has already ended.", PROBLEM)
    answer(as_json, True, f"{'Would cancel' if dry_run else 'Cancelled'} {status.task}[{task_id}].")


def _tenant_and_rest(tenant: str | None, words: tuple[str, ...], count: int, usage: str) -> tuple[str, ...]:
    """The tenant may come first, or as --tenant like any other scope."""
    given = words if tenant is None else (tenant, *words)
    if len(given) != count:
        raise Failure(f"Usage: celery tenancy {usage}", BAD_INPUT)
    return given


@tenancy.command("set-tier")
@click.argument("words", nargs=-1, metavar="TENANT TIER")
@click.option("--tenant", help="The tenant, if it is not given first.")
@click.option("--reset", is_flag=True, help="Hand the tenant back to the resolver.")
@json_option
def set_tier(words: tuple[str, ...], tenant: str | None, reset: bool, as_json: bool) -> None:
    """Put a tenant in a tier. This outranks the resolver."""
    tenant, *tier = _tenant_and_rest(tenant, words, 1 if reset else 2, "set-tier TENANT (TIER | --reset)")
    api = open_tenancy()
    api.set_tier(tenant, tier[0] if tier else None)
    outcome = f"is in tier {api.tenant(tenant).tier}" if tier else "is back with the resolver"
    answer(as_json, None, f"Tenant {tenant!r} {outcome}.")


@tenancy.command("refresh-tier")
@click.argument("words", nargs=-1, metavar="TENANT")
@click.option("--tenant", help="The tenant, if it is not given first.")
@json_option
def refresh_tier(words: tuple[str, ...], tenant: str | None, as_json: bool) -> None:
    """Ask the resolver for a tenant's tier again, now."""
    (tenant,) = _tenant_and_rest(tenant, words, 1, "refresh-tier TENANT")
    tier = open_tenancy().refresh_tier(tenant)
    answer(as_json, tier, f"Tenant {tenant!r} is in tier {tier}.")


def _values(texts: tuple[str, ...]) -> Any:
    """Several rates may be given apart or with commas. The word none lifts a limit."""
    values = [value for text in texts for value in text.split(", ")]
    return None if plain(values[0]) == "none" else values[0] if len(values) == 1 else values


def _override_options(command: Callable[..., None]) -> Callable[..., None]:
    for field in reversed(list(OVERRIDABLE)):
        command = click.option(f"--{field.replace('_', '-')}", multiple=True, help=f"This tenant's {field}.")(command)
    return command


@tenancy.command()
@click.argument("words", nargs=-1, metavar="TENANT")
@click.option("--tenant", help="The tenant, if it is not given first.")
@_override_options
@click.option("--ttl", callback=duration, help="End it after this long, such as 30m.")
@click.option("--remove", is_flag=True, help="End all of the tenant's overrides.")
@json_option
def override(
    words: tuple[str, ...], tenant: str | None, ttl: float | None, remove: bool, as_json: bool, **fields: Any
) -> None:
    """Change one tenant's limits or weight. The value none lifts a limit."""
    (tenant,) = _tenant_and_rest(tenant, words, 1, "override TENANT [OPTIONS]")
    api = open_tenancy()
    if remove:
        api.remove_override(tenant)
    else:
        api.override(tenant, ttl=ttl, **{field: _values(texts) for field, texts in fields.items() if texts})
    answer(as_json, None, f"Tenant {tenant!r} has {api.tenant(tenant).describe_overrides() or 'no overrides'}.")


@tenancy.command()
@click.argument("name", required=False)
@click.argument("value", nargs=-1)
@click.option("--group", multiple=True, help="Change it for this group only. Repeat it if `by` is a tuple.")
@click.option("--reset", is_flag=True, help="Restore what the code declares.")
@json_option
def limits(name: str | None, value: tuple[str, ...], group: tuple[str, ...], reset: bool, as_json: bool) -> None:
    """List the limits, or set the limit NAME to VALUE."""
    api = open_tenancy()
    if (value and reset) or (name is None and reset):
        raise Failure("Usage: celery tenancy limits [NAME [VALUE... | --reset]]", BAD_INPUT)
    if name and (value or reset):
        api.set_limit(name, _values(value) if value else None, group=group or None)
    infos = [info for info in api.limits() if name is None or plain(info.name) == plain(name)]
    if name and not infos and not reset:
        raise NotFound(f"Limit {name!r} is unknown.")
    show("limits", infos, as_json)


@tenancy.command()
@click.option("--queue", help="Only the records of this queue.")
@click.option("--retention", callback=duration, help="Drop records older than this, such as 10m.")
@click.option("--max", "keep", type=click.IntRange(min=0), help="Keep only this many of the newest.")
@click.option("--all", "everything", is_flag=True, help="Drop every record.")
@dry_run_option
@yes_option
@json_option
def clean(everything: bool, dry_run: bool, yes: bool, as_json: bool, **rules: Any) -> None:
    """Drop finished tasks' records early."""
    api = open_tenancy()
    if everything:
        rules["keep"] = 0
    count = api.clean(**rules, dry_run=True)
    if count and not dry_run:
        confirm(f"Drop the records of {counted(count, 'finished task')}?", yes)
        with progress_bar("Dropping", count) as advance:
            count = api.clean(**rules, progress=advance)
    answer(as_json, count, f"{'Would drop' if dry_run else 'Dropped'} {counted(count, 'record')}.")


@tenancy.command()
@click.option("--queue", help="Only this queue.")
@yes_option
@json_option
def release(queue: str | None, yes: bool, as_json: bool) -> None:
    """Hand the Redis backlog back to the broker."""
    api = open_tenancy()
    total = api.release(queue=queue, dry_run=True)
    confirm(f"Move {counted(total, 'task')} from Redis to the broker?", yes)
    with progress_bar("Releasing", total) as advance:
        count = api.release(queue=queue, progress=advance)
    answer(as_json, count, f"Released {counted(count, 'task')} to the broker.")


@tenancy.command("finish-upgrade")
@yes_option
@json_option
def finish_upgrade(yes: bool, as_json: bool) -> None:
    """Shut the previous release out of the store."""
    confirm("Senders and limiters of the previous release will get errors from now on. Go on?", yes)
    finished = open_tenancy().finish_upgrade()
    answer(as_json, finished, "The upgrade is finished." if finished else "There is no upgrade to finish.")
