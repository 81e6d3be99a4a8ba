"""``celery tenancy web``."""

from __future__ import annotations

import click

from .common import BAD_INPUT, PROBLEM, Failure, open_tenancy, tenancy


@tenancy.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8484, show_default=True, type=click.IntRange(0, 65535), help="0 picks a free one.")
@click.option("--allow-host", "names", multiple=True, help="Another name by which browsers reach it.")
@click.option("--read-only", is_flag=True, help="Allow no action.")
@click.option("--hide-arguments", is_flag=True, help="Neither show nor search arguments and error texts.")
def web(host: str, port: int, names: tuple[str, ...], read_only: bool, hide_arguments: bool) -> None:
    """Serve the dashboard, and print its address."""
    try:
        from ...web.server import Server
    except ModuleNotFoundError as error:
        raise Failure(f"{error}. The dashboard needs: pip install 'celery-tenancy[web]'", BAD_INPUT) from error
    app = open_tenancy().app
    try:
        server = Server(app, host, port, names=names, write=not read_only, arguments=not hide_arguments)
    except OSError as error:
        raise Failure(f"Cannot listen on {host}:{port}: {error.strerror}", PROBLEM) from error
    click.echo(f"The dashboard is at {server.url}")
    server.run()
