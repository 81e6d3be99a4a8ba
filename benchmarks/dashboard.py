"""How fast the dashboard's pages are, and what open tabs cost Redis."""

import heapq
import itertools
import multiprocessing
import re
import statistics
import time

from tests.harness.processes import until

from .fleets import OURS, fleet_of, send_all, start_worker
from .measuring import per_call, report, scaled
from .operating import longest_script

TABS, FAILURES = 10, 2000


def fill(fleet, tenancy, tenants, tasks):
    """Leaves failures, usage and timings, and then a backlog with no worker, so that only the tabs use Redis."""
    worker = start_worker(fleet)
    # To sleep for a negative time fails.
    send_all(fleet.work, [(f"free-{number % 100}", -1) for number in range(FAILURES)])
    until(lambda: sum(each.count for each in tenancy.failure_groups()) == FAILURES, "the failures", pause=0.2)
    worker.stop()
    spread, started = tasks - tasks // 10, time.monotonic()
    calls = [(f"free-{number * tenants // spread}",) for number in range(spread)] + [("free-1",)] * (tasks // 10)
    helper = multiprocessing.get_context("fork").Process(target=send_all, args=(fleet.work, calls[: tasks // 2]))
    helper.start()
    send_all(fleet.work, calls[tasks // 2 :])
    helper.join()
    assert tenancy.queue("celery").waiting == tasks
    report("filling the store", "s", time.monotonic() - started)
    return fleet.work.delay("free-1").id, tenancy.failed(limit=1)[0].id


def slowest_page(tenancy):
    """In milliseconds, of every mix of filters, with values that match much and values that match nothing."""
    choices = {
        "tenant": [None, "free-1", "free-7"],
        "queue": [None, "celery"],
        "task": [None, "work", "noop"],
        "state": [None, "PENDING", "SCHEDULED", "SCHEDULED_FOR_RETRY", "RUNNING"],
    }
    mixes = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    return max(min(per_call(lambda _, mix=mix: tenancy.tasks(**mix), 1) for _ in range(3)) for mix in mixes) * 1000


def visit(client, path):
    """Returns the milliseconds that it took, and the seconds after which a tab would ask again."""
    started = time.perf_counter()
    response = client.get(path)
    elapsed = time.perf_counter() - started
    assert response.status_code == 200, (path, response.status)
    return elapsed * 1000, int(re.search(r'data-refresh="(\d*)"', response.text)[1] or 0)


def cost_of_tabs(fleet, client, paths, seconds):
    """In percent of a core, with all else that Redis does meanwhile."""
    started, before = time.monotonic(), fleet.redis.cpu_seconds()
    due = [(started + index / len(paths) * 5, path) for index, path in enumerate(paths)]
    while due[0][0] < started + seconds:
        at, path = heapq.heappop(due)
        time.sleep(max(at - time.monotonic(), 0))
        heapq.heappush(due, (at + visit(client, path)[1], path))
    time.sleep(max(started + seconds - time.monotonic(), 0))
    return 100 * (fleet.redis.cpu_seconds() - before) / (time.monotonic() - started)


def browser(app):
    from celery_tenancy import web

    access = web.Access(user="bench", tenant=web.ALL_TENANTS, write=True, arguments=True)
    return web.dashboard(app, authorize=lambda _: access).flask.test_client()


def dashboard():
    """Listings and the dashboard, with 100,000 tenants and a million waiting tasks."""
    from celery_tenancy import Tenancy

    tenants = scaled(100_000, 100)
    with fleet_of(OURS) as fleet:
        waiting, failed = fill(fleet, Tenancy(fleet.app), tenants, 10 * tenants)
        client = fleet.redis.client
        client.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
        longest_script(client)
        report("the slowest page of 50 tasks, over all mixes of filters", "ms", slowest_page(Tenancy(fleet.app)))
        report("longest script of those pages", "ms", longest_script(client))
        client = browser(fleet.app)
        views = ["/", "/?period=day", "/tenants", "/tenant?id=free-1", "/tasks", f"/task?id={waiting}", "/failures"]
        views += ["/queues", "/limits", "/log", "/slots", f"/task?id={failed}", f"/tenants?after={tenants - 50}"]
        searches = ["/tenants?q=nobody", "/tenants?q=free-7", "/tasks?q=nothing", "/tasks?tenant=free-1"]
        searches += ["/tasks?state=SCHEDULED_FOR_RETRY", "/failures?error=ValueError", "/confirm/clear?queue=celery"]
        for path in views + searches:
            report(f"{path[:40]}, the median of 7", "ms", statistics.median(visit(client, path)[0] for _ in range(7)))
        for name, paths in {"on ten views": views[:TABS], "all on the overview": ["/"] * TABS}.items():
            report(f"Redis's CPU for ten tabs {name}", "%", cost_of_tabs(fleet, client, paths, scaled(10)))
