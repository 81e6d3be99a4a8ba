"""How every benchmark times, compares and prints."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from statistics import median
from types import SimpleNamespace

THIS, CELERY = "this", "plain Celery"

#: What the command line asked for.
options = SimpleNamespace(rounds=3, scale=1.0, only=(), against=())
#: For the chart: each side's samples, by row and unit.
results = {}
#: The patterns of ``--only`` that have found a row.
matched = set()


def scaled(amount, least=1):
    return max(round(amount * options.scale), least)


def wanted(row):
    patterns = {pattern for pattern in options.only if fnmatchcase(row, pattern)}
    matched.update(patterns)
    return bool(patterns) or not options.only


def shown(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_spread(values):
    spread = f" ({shown(min(values))} to {shown(max(values))})" if len(values) > 1 else ""
    return shown(median(values)) + spread


def report(name, unit, value):
    """A figure from a single run, with nothing to compare it with."""
    print(f"  {name:<72} {shown(value):>9} {unit}", flush=True)


def interleave(sides):
    """Each side's samples, from rounds in which the sides take turns."""
    rounds = [[run() for run in sides.values()] for _ in range(options.rounds)]
    return dict(zip(sides, zip(*rounds, strict=True), strict=True))


def compare(row, unit, sides):
    """Prints each side's median, and the median of the rounds' ratios of the first side to each other side.

    A side is a function that returns a figure. If it measures several things, it returns them as attributes, and
    ``unit`` maps the attributes to print to their descriptions.
    """
    if not wanted(row):
        return
    first, *others = sides
    picked = [side for side in others if any(word.lower() in side.lower() for word in options.against)]
    samples = interleave({side: sides[side] for side in (first, *(picked or others))})
    if isinstance(unit, str):
        figures = {unit: samples}
    else:
        figures = {
            words: {side: [getattr(each, field) for each in samples[side]] for side in samples}
            for field, words in unit.items()
        }
    for words, values in figures.items():
        results[row, words] = values
        _print_sides(f"{row}: {words}", values)


def _print_sides(title, samples):
    print(f"  {title}")
    first = next(iter(samples.values()))
    for side, values in samples.items():
        line = f"    {side:<28} {with_spread(values):<32}"
        if values is not first and all(values):
            line += f"ratio {with_spread([mine / theirs for mine, theirs in zip(first, values, strict=True)])}"
        print(line.rstrip(), flush=True)


def per_call(call, count):
    started = time.perf_counter()
    for number in range(count):
        call(number)
    return (time.perf_counter() - started) / count


def calls_a_second(call, seconds=1):
    """The first call, which connects and loads scripts, is not timed."""
    call(0)
    count, started = 0, time.perf_counter()
    while not count or time.perf_counter() - started < seconds * options.scale:
        call(count := count + 1)
    return count / (time.perf_counter() - started)


def processes(count):
    """Spawned, so that plain Celery and the peers run where the package has patched nothing."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _adopt, (vars(options),))


def _adopt(chosen):
    vars(options).update(chosen)


def in_a_process(function, *args, **kwargs):
    with processes(1) as pool:
        return pool.submit(function, *args, **kwargs).result()


def worst_share_error(amounts, expected):
    """In percent of each one's own share."""
    total, whole = sum(amounts.values()), sum(expected.values())
    return 100 * max(abs(amounts[name] / total / (part / whole) - 1) for name, part in expected.items())
