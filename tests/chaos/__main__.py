import shutil
import signal
import sys
import tempfile
import time
from collections import Counter

import click

from . import plan
from .faults import FAULTS
from .run import run
from .setups import SETUPS


def parse_faults(context, parameter, text):
    names = None if text is None else [name for name in text.replace(",", " ").split() if name != "none"]
    for name in names or ():
        if name not in (*FAULTS, "default"):
            raise click.BadParameter(f"There is no fault {name!r}. There are: {', '.join(FAULTS)}.")
    return names


def report(found, facts, seconds):
    tries = Counter((attempt.step, attempt.retries) for attempt in facts.attempts)
    counts = f"{len(tries)} tasks, {tries.total() - len(tries)} repeats, {len(facts('fault'))} faults"
    click.echo(f"{counts}, {seconds:.0f} s, {'FAILED' if found else 'ok'}")
    for kind, cases in found.items():
        click.echo(f"  {kind}: {len(cases)}" + "".join(f"\n    {case}" for case in cases[:3]))


@click.command(epilog=f"The faults are {', '.join(FAULTS)}.")
@click.option("--seeds", type=click.IntRange(1), help="How many.  [default: 20, or 1 with --quick]")
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--tasks", type=click.IntRange(1), help="The fewest tasks a seed.  [default: 1500, or 500 with --quick]")
@click.option("--setup", type=click.Choice(list(SETUPS)), help="By default, seeds take turns.")
@click.option(
    "--faults", callback=parse_faults, help='Names with commas between them, "default" among them; or "none".'
)
@click.option("--quick", is_flag=True, help="One short seed with a few faults.")
@click.option("--keep", is_flag=True, help="Keep the history and logs of seeds that pass, too.")
def main(seeds, first, tasks, setup, faults, quick, keep):
    """Sends a seeded load under faults, and checks its history. Exits with 1 if a seed fails."""
    seeds, tasks, failed = seeds or (1 if quick else 20), tasks or (500 if quick else 1500), 0
    named = [name for name in faults or () if name != "default"]
    setups = [setup] if setup else plan.default_setups(named)
    if not setups or not all(plan.fits(name, setups[0]) for name in named):
        needs = "; ".join(f"{name} needs {' or '.join(FAULTS[name][1])}" for name in named)
        raise click.UsageError(f"The faults do not fit {setup or 'any one set-up'}: {needs}.")
    for seed in range(first, first + seeds):
        setup, folder, began = setups[seed % len(setups)], tempfile.mkdtemp(prefix="chaos-"), time.monotonic()
        usual = plan.default_faults(setup, quick) if faults is None or "default" in faults else []
        click.echo(f"seed {seed} on {setup}: ", nl=False)
        found, facts = run(folder, seed, setup, usual + named, tasks)
        report(found, facts, time.monotonic() - began)
        failed += bool(found)
        if found or keep:
            click.echo(f"  The faults were {', '.join(each.name for each in facts('fault'))}. The logs are in {folder}")
        else:
            shutil.rmtree(folder)
    click.echo(f"{seeds - failed} passed, {failed} failed")
    sys.exit(bool(failed))


# So that a run which is told to stop takes its servers and workers with it.
signal.signal(signal.SIGTERM, signal.default_int_handler)
main()
