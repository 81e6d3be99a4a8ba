"""From a send until the last task's body has run, on threads -c 8. The round trips include the worker's."""

from functools import partial

from celery import group

from tests.harness.processes import until

from ..keys import has_work

SLOTS = 8
TASKS = {
    "bare": "bare",
    "stored": "storing results",
    "rated": "under a rate limit",
    "capped": "under a concurrency limit",
    "unique": "unique",
    "debounced": "debounced",
    "ordered": "ordered",
    "awaits": "async",
    "costs": "report_cost()",
    "acosts": "areport_cost()",
    "saves": "last_checkpoint and checkpoint()",
    "asaves": "acheckpoint()",
    "retries": "retry()",
    "defers": "RetryAfter",
}


def wait_until_idle(site):
    until(lambda: not has_work(site.near_tenancy), "the worker to be idle")


def until_marked(site, start, count=1, kind="mark"):
    path, word = site.far.history.path, f'"{kind}"'.encode()
    before = path.stat().st_size

    def marks():
        # Parsing the whole history this often would take the processor from the worker.
        with path.open("rb") as file:
            file.seek(before)
            return file.read().count(word)

    def call():
        # Kept, as dropping a result unsubscribes from it.
        site.latest = start()
        until(lambda: marks() >= count, f"{count} of {kind}", pause=0.0005)

    return call


def run(task, keys, site, extra=()):
    site.latest = None
    wait_until_idle(site)
    tenant = site.new_tenant()
    members = [site.far.app.tasks[task].si(tenant, key, *extra) for key in keys]
    return until_marked(site, (group(members) if members[1:] else members[0]).delay, len(members))


def abort(how, site):
    wait_until_idle(site)
    tenant = site.new_tenant()
    until_marked(site, partial(site.near.listens.delay, tenant), kind="listening")()
    return until_marked(site, partial(how, site, site.latest.id), kind="fired")


def preempt(site):
    site.near_tenancy.cancel_all("pro-hog")
    wait_until_idle(site)
    until_marked(site, group(site.near.hogs.si("pro-hog") for _ in range(SLOTS)).delay, SLOTS, "hogging")()
    return until_marked(site, partial(site.far.bare.delay, site.new_tenant()))


def rows(batch):
    found = {
        f"run {count}, {words}": partial(run, task, range(count))
        for task, words in TASKS.items()
        for count in (1, batch)
    }
    few = max(batch // 10, 2)
    for count in (1, few):
        found[f"run {count}, 100 kB body"] = partial(run, "bare", range(count), extra=["x" * 100_000])
        found[f"run {count}, 500 kB checkpoint"] = partial(run, "saves", range(count), extra=[500_000])
    for task in ("ordered", "capped"):
        found[f"run {few} of one key, {TASKS[task]}"] = partial(run, task, [0] * few)
    found["revoke(), until the task hears"] = partial(abort, lambda site, task_id: site.far.app.control.revoke(task_id))
    found["cancel(), until the task hears"] = partial(abort, lambda site, task_id: site.tenancy.cancel(task_id))
    # It leaves the pool full, so it comes last.
    found["run 1, which has to preempt another"] = preempt
    return found
