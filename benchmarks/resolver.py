"""What a slow or failing tier resolver costs workers while 10,000 tenants are waiting, and how often they ask it."""

import logging
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise
from statistics import median

from .draining import steady_state
from .fleets import fleet_of, send_all, start_worker
from .measuring import compare, report, scaled, wanted
from .projects.loads import calls
from .throughput import RATE

PROJECT = "benchmarks.projects.resolving"
STATES = {"slow": "takes 50 ms", "down": "is down"}


def throughput_with(state, tenants):
    with fleet_of(PROJECT) as fleet:
        send_all(fleet.noop, calls(2 * tenants, tenants))
        worker = start_worker(fleet, size=8, resolver=state, wait=False)
        return steady_state(worker, fleet.redis, fleet.history, 2 * tenants)


def questions(state, tenants, workers, seconds):
    """When the fleet asked about each tenant of a paused queue."""
    from celery_tenancy import Tenancy

    with fleet_of(PROJECT) as fleet:
        send_all(fleet.noop, calls(tenants, tenants))
        Tenancy(fleet.app).pause(queue="celery")
        fleet.workers(workers, level="CRITICAL", resolver=state)
        time.sleep(seconds)
        times = defaultdict(list)
        for question in fleet.history("asked"):
            times[question.tenant].append(question.at)
        return times


def resolver():
    """What a slow or failing tier resolver costs, and how often workers ask it."""
    logging.getLogger("celery_tenancy.app.resolver").disabled = True
    tenants, seconds = scaled(10_000, 500), scaled(110, 5)
    names = {"none": "no resolver", **{state: f"it {words}" for state, words in STATES.items()}}
    compare("threads -c 8, by resolver", RATE, {names[each]: partial(throughput_with, each, tenants) for each in names})
    for state, workers in (("slow", 1), ("slow", 4), ("down", 4)):
        if not wanted(case := f"{STATES[state]}, workers: {workers}"):
            continue
        times = questions(state, tenants, workers, seconds)
        report(f"{case}: tenants asked about", "%", 100 * len(times) / tenants)
        # A short run ends before any tenant is asked about twice.
        if gaps := [later - earlier for each in times.values() for earlier, later in pairwise(each)]:
            report(f"{case}: time between questions, median", "s", median(gaps))
            report(f"{case}: shortest", "s", min(gaps))
            report(f"{case}: longest", "s", max(gaps))
