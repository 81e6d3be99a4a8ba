"""``celery tenancy slots``."""

from __future__ import annotations

import click

from ...model.text import counted
from .common import confirm, json_option, open_tenancy, show, tenancy, yes_option


@tenancy.group(invoke_without_command=True)
@json_option
@click.pass_context
def slots(ctx: click.Context, as_json: bool) -> None:
    """Show or steer the slot processors."""
    if ctx.invoked_subcommand is None:
        infos = open_tenancy().slots()
        show("slots", infos, as_json)


@slots.command()
@click.argument("name")
def pause(name: str) -> None:
    """Stop running the processor's slots."""
    open_tenancy().pause_slots(name)
    click.echo(f"Paused {name!r}.")


@slots.command()
@click.argument("name")
def resume(name: str) -> None:
    """Carry on from where it was paused."""
    open_tenancy().resume_slots(name)
    click.echo(f"Resumed {name!r}.")


@slots.command()
@click.argument("name")
@yes_option
def reset(name: str, yes: bool) -> None:
    """Forget its progress, so that it starts again from slot 0."""
    api = open_tenancy()
    confirm(f"Forget the progress of {name!r}? Items that it has done will be done again.", yes)
    api.reset_slots(name)
    click.echo(f"{name!r} starts from slot 0 at its next tick.")


@slots.command()
@click.argument("name")
@click.argument("index", type=click.IntRange(min=0), required=False)
def retry(name: str, index: int | None) -> None:
    """Try the failed slot INDEX again, or all that have failed."""
    click.echo(f"{counted(open_tenancy().retry_slots(name, index), 'slot')} will be tried again at the next tick.")
