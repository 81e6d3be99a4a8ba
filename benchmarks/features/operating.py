"""What an operator calls: ``Tenancy``, the command line, metrics and the dashboard. No worker runs.

The app has a result backend, so each cancelled task gets a result.
"""

from functools import partial

from ..dashboard import visit
from ..fleets import fail_all, send_all
from ..operating import REPORTS, command
from .site import plainly

COMMANDS = ("status", "tenants", "tasks", "failed", "usage --csv", "limits", "slots", "doctor", "metrics")
PAGES = ("/", "/tenants", "/tenant?id=free-1", "/tasks", "/tasks?q=nothing", "/failures", "/queues", "/limits")
STEERING = {
    "pause()": lambda tenancy: tenancy.pause("free-1"),
    "resume()": lambda tenancy: tenancy.resume("free-1"),
    "drain()": lambda tenancy: tenancy.drain("free-2"),
    "override()": lambda tenancy: tenancy.override("free-1", rate_limit="5/s"),
    "set_tier()": lambda tenancy: tenancy.set_tier("free-1", "pro"),
    "refresh_tier()": lambda tenancy: tenancy.refresh_tier("free-1"),
    "set_limit()": lambda tenancy: tenancy.set_limit("tokens", "500/s"),
    "pause_slots()": lambda tenancy: tenancy.pause_slots("digest"),
}


def fill(fleet, tenants):
    """Each tenant has a failure, and so usage, and five waiting tasks."""
    send_all(fleet.fails, [(f"free-{number}",) for number in range(tenants)])
    fail_all(fleet.app, "failing")
    send_all(fleet.bare, [(f"free-{number % tenants}", number) for number in range(5 * tenants)])


def ask(call, site):
    return partial(call, site.tenancy)


def waiting(task, count, site):
    tenant = site.new_tenant()
    send_all(site.near.app.tasks[task], [(tenant, key) for key in range(count)])
    return tenant


def failed(count, site):
    # Or earlier replays would fail too.
    site.near_tenancy.clear(queue="failing")
    tenant = waiting("fails", count, site)
    fail_all(site.near.app, "failing")
    return tenant


def on_one(method, site, has_failed=False):
    if has_failed:
        (task,) = site.near_tenancy.failed(failed(1, site))
    else:
        (task,) = site.near_tenancy.tasks(waiting("stored", 1, site))
    return partial(getattr(site.tenancy, method), task.id)


def on_all(method, prepare, count, site):
    tenant = prepare(count, site)

    def call():
        assert getattr(site.tenancy, method)(tenant) == count

    return call


def revoke(count, site):
    ids = [task.id for task in site.near_tenancy.tasks(waiting("stored", count, site), limit=count)]
    return partial(site.far.app.control.revoke, ids)


def by_command(name, prepare, count, site):
    return partial(command, site.far, f"{name} --yes --tenant {prepare(count, site)}")


def by_dashboard(name, prepare, count, site, listing=None):
    """With ``listing``, the tasks are selected one by one."""
    tenant = prepare(count, site)
    ids = listing and [task.id for task in getattr(site.near_tenancy, listing)(tenant, limit=count)]
    query = {"id": ids} if listing else {"tenant": tenant}

    def call():
        page = site.browser.post(f"/do/{name}", query_string=query, headers={"Sec-Fetch-Site": "same-origin"}).text
        assert f"ed {count:,} " in page, page

    return call


def release(count, site):
    site.near_tenancy.clear(queue="celery")
    waiting("bare", count, site)

    def call():
        assert site.tenancy.release(queue="celery") == count

    return call


def changes(batch):
    found = {name: partial(ask, call) for name, call in STEERING.items()}
    found |= {f"{method}()": partial(on_one, method) for method in ("status", "task", "cancel")}
    found |= {f"{method}()": partial(on_one, method, has_failed=True) for method in ("failure", "replay", "discard")}
    bare = partial(waiting, "bare")
    for count in (1, batch):
        found[f"clear() of {count}"] = partial(on_all, "clear", bare, count)
        found[f"cancel_all() of {count}, ordered"] = partial(on_all, "cancel_all", partial(waiting, "ordered"), count)
        found[f"control.revoke() of {count}"] = partial(revoke, count)
        found[f"replay_all() of {count}"] = partial(on_all, "replay_all", failed, count)
        found[f"discard_all() of {count}"] = partial(on_all, "discard_all", failed, count)
        found[f"release() of {count}"] = partial(release, count)
    page = max(batch // 2, 2)
    for name, prepare in (("clear", bare), ("replay", failed)):
        found[f"celery tenancy {name}, of {batch}"] = partial(by_command, name, prepare, batch)
    for name, prepare in (("clear", bare), ("replay-all", failed)):
        found[f"the dashboard's {name}, of {batch}"] = partial(by_dashboard, name, prepare, batch)
    for name, prepare, listing in (
        ("cancel", bare, "tasks"),
        ("replay", failed, "failed"),
        ("discard", failed, "failed"),
    ):
        found[f"the dashboard's {name}, of {page} selected"] = partial(
            by_dashboard, name, prepare, page, listing=listing
        )
    return found


def reports(tenants):
    found = {name: partial(ask, call) for name, call in REPORTS.items()}
    found |= {f"celery tenancy {each}": plainly(lambda site, each=each: command(site.far, each)) for each in COMMANDS}
    found |= {f"the dashboard's {path}": plainly(lambda site, path=path: visit(site.browser, path)) for path in PAGES}
    return {f"{name}, {tenants:,} tenants": row for name, row in found.items()}
