"""What the commands share: the app, errors, exit codes, scopes and JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from datetime import date
from typing import Any, TypeVar

import click
from kombu.exceptions import OperationalError
from redis.exceptions import RedisError

from ...app.extension import extension_of
from ...model.errors import ConfigurationError, InvalidTask, NotFound, TenancyError
from ...model.scopes import Scope
from ...model.text import printable, seconds
from ..operator import without_passwords
from ..tenancy import Tenancy

F = TypeVar("F", bound=Callable[..., Any])

PROBLEM, BAD_INPUT, UNREACHABLE, NOT_FOUND = 1, 2, 3, 4


class Failure(click.ClickException):
    def __init__(self, message: object, exit_code: int) -> None:
        super().__init__(printable(without_passwords(message)))
        self.exit_code = exit_code  # type: ignore[misc]


class OperatorCommands(click.Group):
    """Turns each error that an operator can cause into one line and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise Failure(error.format_message(), BAD_INPUT) from error
        except NotFound as error:
            raise Failure(error, NOT_FOUND) from error
        except (ConfigurationError, InvalidTask) as error:
            raise Failure(error, BAD_INPUT) from error
        except (OperationalError, RedisError) as error:
            raise Failure(error, UNREACHABLE) from error
        except TenancyError as error:
            raise Failure(error, PROBLEM) from error


@click.group(cls=OperatorCommands)
def tenancy() -> None:
    """See and steer tenants, queues, limits and slot processors.

    \b
    Exit codes: 0 done; 1 a problem was found, or the answer was no; 2 bad input;
    3 Redis or the broker is unreachable; 4 no such tier, queue, limit or task.
    """


def open_tenancy() -> Tenancy:
    root = click.get_current_context().find_root()
    app = root.obj.app
    if not root.params.get("app") and not extension_of(app).in_use:
        raise Failure("Name the Celery app: celery -A proj tenancy ...", BAD_INPUT)
    app.loader.import_default_modules()
    return Tenancy(app)


def json_option(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def yes_option(command: F) -> F:
    return click.option("--yes", "-y", is_flag=True, help="Do not ask first.")(command)


def dry_run_option(command: F) -> F:
    return click.option("--dry-run", is_flag=True, help="Only count.")(command)


def scope_options(command: F) -> F:
    for name, meaning in (("task", "A task's name."), ("queue", "A queue's name."), ("tenant", "A tenant's id.")):
        command = click.option(f"--{name}", help=meaning)(command)
    return command


def scope_label(scope: dict[str, Any]) -> str:
    if not (label := str(Scope(**scope))):
        raise Failure("Name at least one of --tenant, --queue and --task.", BAD_INPUT)
    return label


def confirm(question: str, yes: bool) -> None:
    try:
        if yes or click.confirm(question, err=True):
            return
    except click.Abort:
        click.echo(err=True)
    click.echo("Nothing was changed. To go ahead without being asked, add --yes.", err=True)
    raise click.exceptions.Exit(PROBLEM)


def _as_json(value: Any) -> Any:
    return value.isoformat() if isinstance(value, date) else dataclasses.asdict(value)


def answer(as_json: bool, value: Any, sentence: str = "") -> None:
    """Prints what the Python call returned, or a sentence for people."""
    click.echo(json.dumps(value, default=_as_json, indent=2) if as_json else printable(sentence))


def show(table: str, value: Any, as_json: bool = False) -> None:
    """``table`` names a function of ``tables``."""
    if as_json:
        answer(True, value)
        return
    # rich is imported where it is used, so that other celery commands do not pay for it.
    from rich.console import Console

    from . import tables

    console = Console()
    console.print(getattr(tables, table)(value, console), crop=False)


@contextlib.contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(label, total=total)
        yield lambda count: progress.advance(bar, count)


def duration(_ctx: click.Context, option: click.Parameter, text: str | None) -> float | None:
    return None if text is None else seconds(f"--{option.name}", text)
