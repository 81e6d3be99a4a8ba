"""A million items in a cycle of 288 slots."""

import hashlib
from collections import Counter

import psutil

from tests.harness.processes import until

from .bench import OURS, fleet_of, report, start_worker

ITEMS, SLOTS = 1_000_000, 288


def slots():
    from celery_tenancy import Slot, Tenancy

    with fleet_of(OURS, items=ITEMS) as fleet:
        worker = psutil.Process(start_worker(fleet, pool="solo").pid)
        memory = worker.memory_info().rss
        fleet.beat()
        until(lambda: Tenancy(fleet.app).slots()[0].finished, timeout=120, pause=0.5)
        passes = fleet.history("slot")
        assert (len(passes), passes[-1].processed) == (SLOTS, ITEMS)
        report("no-op items with keys, inside a slot", "items/s", ITEMS / sum(each.seconds for each in passes))
        report("growth of the worker's memory over a million items", "MB", (worker.memory_info().rss - memory) / 2**20)

    def owner(key):
        return int.from_bytes(hashlib.blake2b(str(key).encode(), digest_size=8).digest(), "big") % SLOTS

    # Asking all 288 slots about each key would take minutes, so each key's owner is computed, and then asked.
    owners = list(map(owner, range(ITEMS)))
    assert all(Slot(index, SLOTS).owns(key) for key, index in enumerate(owners))
    sizes = Counter(owners).values()
    report("owns(): furthest slot size from the mean", "%", 100 * max(abs(size * SLOTS / ITEMS - 1) for size in sizes))
