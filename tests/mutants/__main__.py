import signal
import sys
import time
from collections import Counter

import click

from .faults import all_mutants
from .mutant import stale_ones
from .trials import CAUGHT, Verdict, failures_without_a_fault, trial


@click.command()
@click.argument("words", nargs=-1)
@click.option("--list", "only_list", is_flag=True, help="Name the mutants, and run nothing.")
def main(words, only_list):
    """Plants each fault whose name has one of WORDS, or all of them. Exits with 1 unless each is caught."""
    mutants = [each for each in all_mutants() if not words or any(word.lower() in each.name.lower() for word in words)]
    if not mutants:
        raise click.UsageError("No mutant has such a name. --list names them all.")
    if only_list:
        click.echo("\n".join(mutant.name for mutant in mutants))
        return
    # So that the workers and copies of a run that is stopped go with it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    began, counts = time.monotonic(), Counter()
    known = {name: Verdict("stale", why) for name, why in stale_ones(mutants).items()}
    click.echo("Running their tests with no fault planted...")
    for name, why in failures_without_a_fault([each for each in mutants if each.name not in known]).items():
        known[name] = Verdict("unproven", f"It fails with no fault planted. {why}")
    for mutant in mutants:
        verdict = known.get(mutant.name) or trial(mutant)
        counts[verdict.kind] += 1
        click.echo(f"{verdict.kind if verdict.kind == CAUGHT else verdict.kind.upper():<10} {mutant.name}")
        if verdict.why:
            click.echo(f"{'':<13}{verdict.why[:300]}")
    click.echo(f"{', '.join(f'{count} {kind}' for kind, count in counts.items())}, in {time.monotonic() - began:.0f} s")
    sys.exit(counts[CAUGHT] < len(mutants))


main()
