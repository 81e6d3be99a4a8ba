"""A million items in a cycle of 288 slots."""

import hashlib
from collections import Counter

import psutil

from tests.harness.processes import until

from .fleets import OURS, fleet_of, start_worker
from .measuring import report, scaled

SLOTS = 288


def slots():
    """A slot processor's speed and memory, and how evenly keys fall into slots."""
    from celery_tenancy import Slot, Tenancy

    items = scaled(1_000_000)
    with fleet_of(OURS, items=items) as fleet:
        worker = psutil.Process(start_worker(fleet, pool="solo").pid)
        memory = worker.memory_info().rss
        fleet.beat()
        until(lambda: Tenancy(fleet.app).slots()[0].finished, timeout=120, pause=0.5)
        passes = fleet.history("slot")
        assert (len(passes), passes[-1].processed) == (SLOTS, items)
        report("no-op items with keys, inside a slot", "items/s", items / sum(each.seconds for each in passes))
        report(f"growth of the worker's memory over {items:,} items", "MB", (worker.memory_info().rss - memory) / 2**20)

    def owner(key):
        return int.from_bytes(hashlib.blake2b(str(key).encode(), digest_size=8).digest(), "big") % SLOTS

    # Asking all 288 slots about each key would take minutes, so each key's owner is computed, and then asked.
    owners = list(map(owner, range(items)))
    assert all(Slot(index, SLOTS).owns(key) for key, index in enumerate(owners))
    sizes = Counter(owners).values()
    report("owns(): furthest slot size from the mean", "%", 100 * max(abs(size * SLOTS / items - 1) for size in sizes))
