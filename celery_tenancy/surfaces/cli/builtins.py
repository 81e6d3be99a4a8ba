"""What the package adds to Celery's own commands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click
from celery.bin.purge import purge
from celery.bin.worker import worker

from ...integration import remote
from ...integration.hooks import wrap
from ...rules.errors import ConfigurationError
from ..tenancy import Tenancy
from .common import BAD_INPUT, Failure


def _wrap_purge(original: Callable[..., None]) -> Callable[..., None]:
    def callback(**options: Any) -> None:
        app = click.get_current_context().obj.app
        runtime = remote.runtime_with_store(app)
        if runtime is None:
            original(**options)
            return
        known = options["queues"] or [queue.name for queue in Tenancy(app).queues()]
        names = sorted(set(known) - set(options["exclude_queues"] or ()))
        # Celery asks for confirmation, and raises if it is refused.
        original(**{**options, "queues": known})
        click.echo(f"Purged {remote.purge(runtime, names)} tasks from the tenancy backlog.")

    return callback


def _wrap_worker(original: Callable[..., None]) -> Callable[..., None]:
    def callback(**options: Any) -> None:
        try:
            original(**options)
        except ConfigurationError as error:
            raise Failure(error, BAD_INPUT) from error

    return callback


def extend() -> None:
    wrap(purge, "callback", _wrap_purge)
    wrap(worker, "callback", _wrap_worker)
