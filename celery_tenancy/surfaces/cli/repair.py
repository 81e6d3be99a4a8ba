"""The commands for single tasks and failures."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from ...app.extension import extension_of
from ...model.errors import NotFound
from ...model.history import FailedTask, Page
from ...model.text import counted
from ..repair import NONE_KEPT
from ..tenancy import Tenancy
from .common import (
    BAD_INPUT,
    F,
    Failure,
    answer,
    confirm,
    dry_run_option,
    json_option,
    open_tenancy,
    progress_bar,
    scope_options,
    show,
    tenancy,
    yes_option,
)


def _page_options(command: F) -> F:
    command = click.option("--after", help="Go on from where an earlier page ended.")(command)
    return click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True, help="How many.")(command)


def _failure_options(command: F) -> F:
    command = click.option("--since", help="Only failures this recent, such as 1h or 2027-01-31T09:00 (UTC).")(command)
    command = click.option("--error", help="The name of the exception's class.")(command)
    return click.argument("task_id", required=False)(scope_options(command))


def _open_failures() -> Tenancy:
    """An empty list must not pass for a sign that nothing has failed."""
    api = open_tenancy()
    if extension_of(api.app).backlog.in_broker:
        click.echo(NONE_KEPT, err=True)
    return api


def _show_page(name: str, page: Page[Any], as_json: bool) -> None:
    show(name, page, as_json)
    if page.next:
        click.echo(f"There may be more: add --after {page.next}", err=as_json)


@tenancy.command()
@scope_options
@click.option("--state", help="PENDING, SCHEDULED, SCHEDULED_FOR_RETRY or RUNNING.")
@click.option("--contains", help="Search ids and arguments for this text.")
@_page_options
@json_option
def tasks(as_json: bool, limit: int, after: str | None, **filters: Any) -> None:
    """List the tasks that run, wait or are scheduled."""
    api = open_tenancy()
    page = api.tasks(**filters, limit=limit, after=after)
    while page.next and len(page) < limit:
        more = api.tasks(**filters, limit=limit - len(page), after=page.next)
        page = Page([*page, *more], more.next)
    _show_page("tasks", page, as_json)


def _show_failures_of(api: Tenancy, task_id: str, as_json: bool, filters: dict[str, Any]) -> None:
    page = Page[FailedTask]() if as_json else api.failed(task_id=task_id, **filters)
    if page:
        _show_page("tracebacks", page, as_json)
    elif failure := api.failure(task_id, tenant=filters["tenant"]):
        answer(True, failure) if as_json else show("tracebacks", [failure])
    else:
        raise NotFound(f"No failure of task {task_id!r} is kept.")


@tenancy.command()
@_failure_options
@click.option("--by-error", is_flag=True, help="Count them by error, task and queue.")
@_page_options
@json_option
def failed(task_id: str | None, by_error: bool, as_json: bool, **filters: Any) -> None:
    """List the tasks that failed for good, or show those with one id, with their tracebacks."""
    api = _open_failures()
    if task_id is not None:
        _show_failures_of(api, task_id.strip(), as_json, filters)
    elif by_error:
        if filters["since"]:
            raise Failure("--by-error counts all that are kept, so it cannot go with --since.", BAD_INPUT)
        groups = api.failure_groups(filters["tenant"], queue=filters["queue"], task=filters["task"])
        groups = [group for group in groups if filters["error"] in (None, group.error)]
        show("failure_groups", groups, as_json)
    else:
        _show_page("failures", api.failed(**filters), as_json)


def _is_single(task_id: str | None, filters: dict[str, Any], dry_run: bool) -> bool:
    given = {name for name, value in filters.items() if value is not None}
    if task_id is None and not given:
        raise Failure("Name a task's id, or any of --tenant, --queue, --task, --error and --since.", BAD_INPUT)
    if task_id is not None and (given - {"tenant"} or dry_run):
        raise Failure("A task's id can go with --tenant, but with no other filter, and not with --dry-run.", BAD_INPUT)
    return task_id is not None


def _take_all(
    action: Callable[..., int], verb: str, filters: dict[str, Any], dry_run: bool, yes: bool, as_json: bool
) -> None:
    count = action(**filters, dry_run=True)
    if count and not dry_run:
        confirm(f"{verb} {counted(count, 'failed task')}?", yes)
        with progress_bar(f"{verb}ing", count) as advance:
            count = action(**filters, progress=advance)
    answer(as_json, count, f"{f'Would {verb.lower()}' if dry_run else f'{verb}ed'} {counted(count, 'failed task')}.")


@tenancy.command()
@_failure_options
@dry_run_option
@yes_option
@json_option
def replay(task_id: str | None, dry_run: bool, yes: bool, as_json: bool, **filters: Any) -> None:
    """Send one failed task again, or all that match."""
    if _is_single(task_id, filters, dry_run):
        new_id = open_tenancy().replay(str(task_id).strip(), tenant=filters["tenant"]).id
        answer(as_json, new_id, f"Replayed as task {new_id}.")
    else:
        _take_all(_open_failures().replay_all, "Replay", filters, dry_run, yes, as_json)


@tenancy.command()
@_failure_options
@dry_run_option
@yes_option
@json_option
def discard(task_id: str | None, dry_run: bool, yes: bool, as_json: bool, **filters: Any) -> None:
    """Drop one failure, or all that match."""
    if _is_single(task_id, filters, dry_run):
        open_tenancy().discard(str(task_id).strip(), tenant=filters["tenant"])
        answer(as_json, None, f"Discarded the failure of task {task_id}.")
    else:
        _take_all(_open_failures().discard_all, "Discard", filters, dry_run, yes, as_json)
