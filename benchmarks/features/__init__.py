"""Each feature through each interface, on small and large inputs, beside Redis and at a distance from it.

A row is a name and a function of a site. The function prepares what it needs, and returns the call to time. Its
round trips are counted over all connections, so they include those that overlap and those that nobody waits for.
"""

import contextlib
import time
from functools import partial
from statistics import median

from ..fleets import fleet_of, fleet_on, scratch_redis, snapshot_of, start_worker
from ..latency import DISTANCES
from ..measuring import interleave, scaled, shown, wanted, with_spread
from . import calling, operating, running
from .site import PROJECT, Site


@contextlib.contextmanager
def site_at(distance, snapshot, with_worker):
    with (
        scratch_redis(snapshot) as server,
        fleet_on(server, PROJECT, results_too=True) as near,
        fleet_on(server, PROJECT, distance, results_too=True) as far,
        contextlib.closing(Site(far, near)) as site,
    ):
        if with_worker:
            start_worker(far, pool="threads", size=running.SLOTS)
        yield site


def timed(row, site):
    """Milliseconds, and round trips where a proxy counts them."""
    call = row(site)
    trips, started = site.round_trips(), time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000, site.round_trips() - trips


def measure(rows, fill=None, with_worker=False):
    """Prints each row, and yields its name, its round trips, and the milliseconds that the greatest distance adds."""
    rows = {name: row for name, row in rows.items() if wanted(name)}
    if not rows:
        return
    with fleet_of(PROJECT) as fleet:
        if fill:
            fill(fleet)
        snapshot = snapshot_of(fleet.redis)
    with contextlib.ExitStack() as stack:
        sites = {each: stack.enter_context(site_at(each, snapshot, with_worker)) for each in (0, *DISTANCES)}
        for name, row in rows.items():
            samples = interleave({distance: partial(timed, row, site) for distance, site in sites.items()})
            times = [[elapsed for elapsed, _ in each] for each in samples.values()]
            # The fewest, as the first round also connects and loads scripts.
            trips = min(count for _, count in samples[DISTANCES[-1]])
            print_row(name, trips, map(with_spread, times))
            yield name, trips, median(times[-1]) - median(times[0])


def print_row(name, trips, columns):
    print(f"  {name:<62} {trips:>5}  " + "".join(f"{each:<26}" for each in columns).rstrip(), flush=True)


def features():
    """Each feature through each interface, small and large, also at 2 ms and 20 ms from Redis."""
    print_row("", "trips", ["ms beside Redis", *(f"ms at {distance} ms" for distance in DISTANCES)])
    batch, tenants = scaled(100, 2), scaled(2000, 20)
    measured = [
        *measure(calling.rows(batch)),
        *measure(running.rows(batch), with_worker=True),
        *measure(operating.changes(batch), partial(operating.fill, tenants=10)),
    ]
    for count in (10, tenants):
        measured += measure(operating.reports(count), partial(operating.fill, tenants=count))
    print(f"  What {DISTANCES[-1]} ms slows most:")
    for name, trips, added in sorted(measured, key=lambda each: -each[2])[:20]:
        print_row(name, trips, [f"{shown(added)} ms more"])
