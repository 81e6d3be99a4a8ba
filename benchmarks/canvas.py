"""One canvas at a time on prefork -c 8, from building it until ``get()`` returns."""

from celery import chain, chord

from .fleets import start_worker
from .measuring import calls_a_second, scaled
from .sending import compare_senders, members

SLOTS, PATIENCE = 8, 120


def run_chord(fleet, size):
    chord(members(fleet, size), fleet.noop.si("free-1")).delay().get(PATIENCE)


def warm_worker(fleet):
    start_worker(fleet, pool="prefork", size=SLOTS)
    # Each child connects to the backend when it runs its first task.
    run_chord(fleet, 3 * SLOTS)


def chains(fleet):
    warm_worker(fleet)
    return calls_a_second(lambda _: chain(fleet.noop.si("free-1") for _ in range(10)).delay().get(PATIENCE), 2)


def chords(fleet):
    warm_worker(fleet)
    size = scaled(1000)
    return size * calls_a_second(lambda number: run_chord(fleet, size if number else 2), 2)


def canvas():
    """A chain and a chord, end to end, beside plain Celery."""
    compare_senders("chain of 10", "chains/s", chains, results_too=True)
    compare_senders("chord of 1,000", "tasks/s", chords, results_too=True)
