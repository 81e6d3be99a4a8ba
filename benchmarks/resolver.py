"""What a slow or failing tier resolver costs workers while 10,000 tenants are waiting, and how often they ask it."""

import logging
import time
from collections import defaultdict
from itertools import pairwise
from statistics import median

from celery_tenancy import Tenancy
from tests.harness.processes import until

from .bench import MARK_EVERY, fleet_of, rate_of_marks, report, send_all, start_worker

PROJECT = "benchmarks.projects.resolving"
STATES = {"slow": "takes 50 ms", "down": "is down"}


def fill(fleet, tenants, count):
    send_all(fleet.noop, ((f"tenant-{number % tenants}", number % MARK_EVERY == 0) for number in range(count)))


def throughput_with(state, tenants):
    count = 4 * tenants
    with fleet_of(PROJECT) as fleet:
        fill(fleet, tenants, count)
        start_worker(fleet, size=8, resolver=state)
        until(lambda: len(fleet.history("mark")) >= count // MARK_EVERY, "the backlog to drain", 600, pause=0.2)
        return rate_of_marks(fleet.history("mark"))


def questions(state, tenants, workers, seconds):
    """When the fleet asked about each tenant of a paused queue."""
    with fleet_of(PROJECT) as fleet:
        fill(fleet, tenants, tenants)
        Tenancy(fleet.app).pause(queue="celery")
        fleet.workers(workers, level="CRITICAL", resolver=state)
        time.sleep(seconds)
        times = defaultdict(list)
        for question in fleet.history("asked"):
            times[question.tenant].append(question.at)
        return times


def resolver(tenants=10_000, seconds=110):
    logging.getLogger("celery_tenancy.app.resolver").disabled = True
    baseline = throughput_with("none", tenants)
    for state, words in STATES.items():
        report(
            f"threads -c 8, the resolver {words}", "tasks/s", throughput_with(state, tenants), baseline, "no resolver"
        )
    for state, workers in (("slow", 1), ("slow", 4), ("down", 4)):
        times, case = questions(state, tenants, workers, seconds), f"{STATES[state]}, workers: {workers}"
        gaps = [later - earlier for each in times.values() for earlier, later in pairwise(each)]
        report(f"{case}: tenants asked about", "%", 100 * len(times) / tenants)
        report(f"{case}: median time between questions", "s", median(gaps))
        report(f"{case}: shortest", "s", min(gaps))
        report(f"{case}: longest", "s", max(gaps))
