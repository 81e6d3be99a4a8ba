import shutil
import sys
import tempfile

import click

from .run import run


@click.command()
@click.option("--seeds", default=20, show_default=True)
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--tasks", default=10_000, show_default=True, help="Tasks a seed.")
@click.option("--plant", is_flag=True, help="Plant faults that the checker must catch.")
def main(seeds, first, tasks, plant):
    failed = 0
    for seed in range(first, first + seeds):
        folder = tempfile.mkdtemp(prefix="chaos-")
        found, history = run(folder, seed, tasks, plant)
        starts = [(event.family, event.part, event.retries) for event in history("start")]
        repeats = len(starts) - len(set(starts))
        click.echo(f"seed {seed}: {len(starts)} starts, {len(history('fault'))} faults, {repeats} repeats", nl=False)
        click.echo("".join(f"\n  {kind}: {len(cases)}, such as {cases[:3]}" for kind, cases in found.items()) or ", ok")
        if found:
            failed += 1
            click.echo(f"  The logs are in {folder}")
        else:
            shutil.rmtree(folder)
    click.echo(f"{seeds - failed} passed, {failed} failed")
    sys.exit(bool(failed))


main()
