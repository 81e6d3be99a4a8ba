"""What the package adds to Celery's own commands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from ..control.commands import Commands, has_store
from ..model.errors import ConfigurationError, FormatError
from ..surfaces.cli.common import BAD_INPUT, Failure
from ..surfaces.tenancy import Tenancy


def purge(original: Callable[..., None], **options: Any) -> None:
    app = click.get_current_context().obj.app
    if not has_store(app):
        original(**options)
        return
    known = options["queues"] or [queue.name for queue in Tenancy(app).queues()]
    names = sorted(set(known) - set(options["exclude_queues"] or ()))
    # Celery asks for confirmation, and raises if it is refused.
    original(**{**options, "queues": known})
    click.echo(f"Purged {Commands(app).purge(names)} tasks from the tenancy backlog.")


def worker(original: Callable[..., None], **options: Any) -> None:
    try:
        original(**options)
    except (ConfigurationError, FormatError) as error:
        raise Failure(error, BAD_INPUT) from error
