"""An operator's calls, with 10,000 tenants and a million waiting tasks."""

import re
import time
from functools import partial
from operator import methodcaller

from tests.harness.processes import until

from .fleets import OURS, fleet_of, send_all, start_worker
from .measuring import calls_a_second, compare, report, scaled

TIERS = {"free": {"rate_limit": "1/h"}, "pro": {"weight": 5}}


def scrape(tenancy):
    from celery_tenancy.surfaces.metrics import TenancyCollector

    return list(TenancyCollector(tenancy.app).collect())


#: Those that should cost no more with a large backlog than with a small one.
BOUNDED_REPORTS = {
    "queues()": lambda tenancy: tenancy.queues(),
    "tenant()": lambda tenancy: tenancy.tenant("free-1"),
    "tenants(50)": lambda tenancy: tenancy.tenants(50),
    "a metrics scrape": scrape,
}
REPORTS = {
    **BOUNDED_REPORTS,
    **{
        f"{name}()": methodcaller(name)
        for name in (
            *("tenants", "shares", "longest_waiting", "levels", "limits", "workers", "pauses", "slots", "actions"),
            *("tasks", "failed", "failure_groups", "usage", "timings", "activity", "doctor"),
        )
    },
    "tasks(limit=1000)": methodcaller("tasks", limit=1000),
    "tasks(contains=...)": methodcaller("tasks", contains="nothing"),
    "failed(limit=1000)": methodcaller("failed", limit=1000),
    "search_tenants()": methodcaller("search_tenants", "nobody"),
}


def command(fleet, words):
    done = fleet.cli("tenancy", *words.split())
    # 1 is also for a problem that it found, such as a scratch Redis's lack of persistence.
    assert done.returncode <= 1 and not re.search("^(Error|Traceback)", done.stderr, re.MULTILINE), done.stderr


def compare_reads(fleet, count):
    from celery_tenancy import Tenancy

    def rate(read, tenancy):
        return calls_a_second(lambda _: read(tenancy), 0.3)

    with fleet_of(OURS, tenancy_tiers=TIERS) as small:
        send_all(small.work, [(f"free-{number % 100}",) for number in range(1000)])
        sides = {f"at {count:,} tasks": Tenancy(fleet.app), "at 1,000": Tenancy(small.app)}
        for name, read in BOUNDED_REPORTS.items():
            compare(name, "calls/s", {side: partial(rate, read, tenancy) for side, tenancy in sides.items()})


def until_next_start(fleet, tenant, change):
    count, started = len(fleet.history("ran", tenant=tenant)), time.time()
    change()
    return (fleet.wait("ran", count + 1, tenant=tenant)[count].at - started) * 1000


def longest_script(client):
    """In milliseconds, since the last call."""
    # Reading and resetting a long log are slow commands themselves.
    scripts = [entry for entry in client.slowlog_get(100_000) if entry["command"].startswith(b"EVAL")]
    longest = max((entry["duration"] for entry in scripts), default=0)
    client.slowlog_reset()
    return longest / 1000


def operating():
    """Reports and steering, with 10,000 tenants and a million waiting tasks."""
    from celery_tenancy import Tenancy

    tenants, flood = scaled(10_000, 10), scaled(100_000)
    count = 90 * tenants + flood
    with fleet_of(OURS, tenancy_tiers=TIERS) as fleet:
        tenancy, client = Tenancy(fleet.app), fleet.redis.client
        client.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
        send_all(fleet.work, ((f"free-{number % tenants}",) for number in range(90 * tenants)))
        send_all(fleet.work, [("free-flood",)] * flood)
        report(f"longest script while sending {count:,}", "ms", longest_script(client))
        report("Redis memory a waiting task", "bytes", client.info("memory")["used_memory"] / count)
        compare_reads(fleet, count)

        start_worker(fleet, pool="prefork", size=4)
        until(lambda: len(fleet.history("ran")) > tenants, timeout=60, pause=0.5)
        report(f"longest script while {tenants:,} tenants reach their limit", "ms", longest_script(client))
        send_all(fleet.work, [("pro-busy", 0.02)] * scaled(20_000, 5000))
        report(
            "an override takes effect in",
            "ms",
            until_next_start(fleet, "free-1", lambda: tenancy.override("free-1", rate_limit="2/h")),
        )
        report(
            "a change of tier takes effect in",
            "ms",
            until_next_start(fleet, "free-2", lambda: tenancy.set_tier("free-2", "pro")),
        )
        paused = time.time()
        tenancy.pause("pro-busy")
        time.sleep(1)
        report("last start after a pause", "ms", max(fleet.history("ran", tenant="pro-busy")[-1].at - paused, 0) * 1000)
        report(
            "a resume takes effect in", "ms", until_next_start(fleet, "pro-busy", lambda: tenancy.resume("pro-busy"))
        )

        longest_script(client)
        others, started = len(fleet.history("ran")), time.time()
        assert tenancy.clear("free-flood") == flood - 1
        elapsed = time.time() - started
        report(f"clearing {flood:,} tasks", "s", elapsed)
        report("longest script meanwhile", "ms", longest_script(client))
        report(
            "other tenants' tasks meanwhile, of 200 a second",
            "a second",
            (len(fleet.history("ran")) - others) / elapsed,
        )

        tenancy.pause("pro-busy")
        for words in ("status", "tenants --json", "limits", "doctor", "metrics", "clean --all -y"):
            command(fleet, words)
        report("longest script of the command line's reports and clean", "ms", longest_script(client))
