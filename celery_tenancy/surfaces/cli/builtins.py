"""Making Celery's own ``celery purge`` cover the backlog."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click
from celery.bin.purge import purge

from ...integration import remote
from ...integration.hooks import wrap
from ..tenancy import Tenancy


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


def extend_purge() -> None:
    wrap(purge, "callback", _wrap_purge)
