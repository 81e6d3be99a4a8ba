"""Sends a second, through each interface. Each contender sends from a process of its own."""

import json
import subprocess
import sys
import time

from celery import chord, group

from .bench import OURS, PLAIN, alternating, fleet_of, per_call, report


def each(send, count=4000):
    send(0)
    return 1 / per_call(send, count)


def whole(make, count):
    started = time.perf_counter()
    result = make().delay()
    elapsed = time.perf_counter() - started
    del result
    return count / elapsed


def members(fleet, count):
    return [fleet.noop.s(f"free-{number % 100}") for number in range(count)]


CASES = {
    "delay()": ({}, lambda fleet: each(lambda n: fleet.noop.delay(f"free-{n % 100}"))),
    "delay(), with a result backend": (
        {"results_too": True},
        lambda fleet: each(lambda n: fleet.noop.delay(f"free-{n % 100}"), 2000),
    ),
    "delay(), 100 kB body": ({}, lambda fleet: each(lambda n: fleet.noop.delay("free-1", False, "x" * 100_000), 500)),
    "delay(), broker backlog": (
        {"tenancy_backlog": "broker"},
        lambda fleet: each(lambda n: fleet.noop.delay(f"free-{n % 100}")),
    ),
    "send_task()": ({}, lambda fleet: each(lambda n: fleet.app.send_task("noop", [f"free-{n % 100}"]))),
    "group of 10": ({}, lambda fleet: 10 * each(lambda n: group(members(fleet, 10)).delay(), 300)),
    "group of 10,000": ({}, lambda fleet: whole(lambda: group(members(fleet, 10_000)), 10_000)),
    "chord of 2,000": (
        {"results_too": True},
        lambda fleet: whole(lambda: chord(members(fleet, 2000), fleet.noop.si("free-1")), 2000),
    ),
}


def measure(project, case):
    command = [sys.executable, "-m", "benchmarks.sending", project, case]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def sending():
    for case in CASES:
        contenders = [lambda project=project, case=case: measure(project, case) for project in (OURS, PLAIN)]
        report(case, "sends/s", *alternating(contenders, 3))


if __name__ == "__main__":
    config, run = CASES[sys.argv[2]]
    with fleet_of(sys.argv[1], **config) as sender:
        print(run(sender))
    assert ("celery_tenancy" in sys.modules) == (sys.argv[1] == OURS)
