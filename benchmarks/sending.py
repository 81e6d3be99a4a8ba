"""Sends a second from one thread, through each interface. Each side sends from a process of its own."""

import time
from functools import partial

from celery import chord, group

from .fleets import OURS, PLAIN, lone_fleet
from .measuring import CELERY, THIS, calls_a_second, compare, in_a_process, scaled


def members(fleet, count):
    return [fleet.noop.si(f"free-{number % 100}") for number in range(count)]


def delays(fleet, body=0):
    noop, extra = fleet.noop, (False, "x" * body) if body else ()
    return calls_a_second(lambda number: noop.delay(f"free-{number % 100}", *extra))


def by_name(fleet):
    return calls_a_second(lambda number: fleet.app.send_task("noop", [f"free-{number % 100}"]))


def small_groups(fleet):
    return 10 * calls_a_second(lambda _: group(members(fleet, 10)).delay())


def one_canvas(fleet, count, callback=False):
    def send(size):
        header = members(fleet, size)
        return (chord(header, fleet.noop.si("free-1")) if callback else group(header)).delay()

    send(2)
    count, started = scaled(count), time.perf_counter()
    result = send(count)
    elapsed = time.perf_counter() - started
    del result
    return count / elapsed


ROWS = {
    "delay()": (delays, {}),
    "send_task()": (by_name, {}),
    "delay(), with a result backend": (delays, {"results_too": True}),
    "delay(), 100 kB body": (partial(delays, body=100_000), {}),
    "delay(), broker backlog": (delays, {"tenancy_backlog": "broker"}),
    "group of 10": (small_groups, {}),
    "group of 10,000": (partial(one_canvas, count=10_000), {}),
    "chord of 2,000": (partial(one_canvas, count=2000, callback=True), {"results_too": True}),
}


def _measure(project, run, config):
    with lone_fleet(project, **config) as fleet:
        return run(fleet)


def compare_senders(row, unit, run, **config):
    """``run(fleet)`` gives the figure."""
    projects = {THIS: OURS, CELERY: PLAIN}
    compare(row, unit, {side: partial(in_a_process, _measure, projects[side], run, config) for side in projects})


def sending():
    """Sending, through each interface, beside plain Celery."""
    for row, (run, config) in ROWS.items():
        compare_senders(row, "tasks/s", run, **config)
