"""How soon a tenant gets a slot in a pool full of long tasks, and whether shares then settle."""

import random
import time

from .fleets import KEYED, fleet_of, start_worker
from .measuring import report, scaled

SLOTS = 4


def latency(trials):
    with fleet_of(KEYED) as fleet:
        start_worker(fleet, pool="prefork", size=SLOTS)
        for _ in range(2 * SLOTS):
            fleet.export.delay("hog")
        fleet.wait("page", 30 * SLOTS)
        report("preemptions in 3 s with no other tenant waiting", "tasks", len(fleet.history("aborted")))
        waits, dice = [], random.Random(1)
        for trial in range(trials):
            sent = time.time()
            fleet.unordered.delay("quiet", 0, True)
            waits.append(fleet.wait("mark", trial + 1)[-1].at - sent)
            time.sleep(dice.uniform(0.2, 0.5))
        report(f"another tenant's wait, longest of {trials}", "s", max(waits))
        report("tasks that stepped aside", "tasks", len(fleet.history("aborted", reason="preempted")))
        pages = [(each.id, each.page) for each in fleet.history("page")]
        report("pages done twice", "pages", len(pages) - len(set(pages)))


def settling(weight, stops_after, seconds):
    """On a moved clock. The second tenant comes when the first has every slot."""
    from celery_tenancy import TenantTask
    from tests.harness.long_tasks import LongTasks, job

    tiers = {"tenancy_tiers": {"free": {"weight": 1}, "pro": {"weight": weight}}, "tenancy_tier_resolver": str}
    with fleet_of(KEYED, **tiers) as fleet:
        task = fleet.app.task(base=TenantTask, tenant_key="account", preemptible=True, shared=False)(job)
        with LongTasks(fleet.app) as pool:
            pool.worker(8)
            for tenant, length in (("free", 1), ("pro", 30)):
                for _ in range(40):
                    task.delay(tenant, stops_after=stops_after)
                pool.run(length)
            early, held = pool.preemptions, []
            for _ in range(seconds // 10):
                pool.run(10)
                held.append(pool.slots["pro"])
            case = f"weights 1:{weight}, {stops_after} s to stop"
            share = 8 * weight / (1 + weight)
            report(f"{case}: newcomer's slots, with a share of {share:g}", "slots", sum(held) / len(held))
            report(f"{case}: preemptions in the first 30 s", "tasks", early)
            report(f"{case}: preemptions in the next {seconds} s", "tasks", pool.preemptions - early)


def preemption():
    """How soon a tenant gets a slot in a pool full of long tasks."""
    latency(scaled(8, 2))
    for weight, stops_after in ((1, 0.1), (3, 8)):
        settling(weight, stops_after, scaled(1200, 100))
