"""How soon a running task hears, and what it costs to listen."""

import signal
import time
import timeit

from celery.contrib.abortable import AbortableTask as CeleryAbortable

from .fleets import OURS, PLAIN, fleet_of, start_worker
from .measuring import THIS, compare, options, report, scaled, wanted


def delay_of(fleet, kind, action):
    count, started = len(fleet.history(kind)), time.time()
    action()
    return (fleet.wait(kind, count + 1)[count].at - started) * 1000


def listening(fleet, *args):
    count = len(fleet.history("listening"))
    result = fleet.listens.delay("free-1", *args)
    fleet.wait("listening", count + 1)
    return result


def abort_latency():
    """How soon a running task hears of a revoke or a shutdown."""
    count = scaled(20)
    for pool in filter(wanted, ("prefork", "threads", "gevent", "solo")):
        with fleet_of(OURS) as fleet:
            worker = start_worker(fleet, pool=pool)
            revokes = [delay_of(fleet, "fired", listening(fleet).revoke) for _ in range(count)]
            fleet.wait("stopped", count)
            last = listening(fleet, True)
            report(f"{pool}: revoke to signal, longest of {count}", "ms", max(revokes))
            report(
                f"{pool}: SIGTERM to signal", "ms", delay_of(fleet, "fired", lambda w=worker: w.signal(signal.SIGTERM))
            )
            time.sleep(3 * options.scale)
            report(f"{pool}: revoke during warm shutdown", "ms", delay_of(fleet, "stopped", last.revoke))


def abort_check():
    """Checking for an abort, beside celery.contrib.abortable."""
    from celery_tenancy import AbortableTask

    with fleet_of(PLAIN, results_too=True) as fleet:

        @fleet.app.task(base=AbortableTask, bind=True, shared=False)
        def ours(self):
            return min(timeit.repeat("task.abort_signal.aborted", globals={"task": self}, number=10**5)) / 10**5

        @fleet.app.task(base=CeleryAbortable, bind=True, shared=False)
        def theirs(self):
            return min(timeit.repeat(self.is_aborted, number=500)) / 500

        sides = {THIS: lambda: 1 / ours.apply().get(), "contrib.abortable": lambda: 1 / theirs.apply().get()}
        compare("checking for an abort", "checks/s", sides)
