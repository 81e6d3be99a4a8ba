"""An operator's calls, with 10,000 tenants and a million waiting tasks."""

import time
from functools import partial

from tests.harness.processes import until

from .fleets import OURS, fleet_of, send_all, start_worker
from .measuring import calls_a_second, compare, report, scaled

TIERS = {"free": {"rate_limit": "1/h"}, "pro": {"weight": 5}}


def reads(fleet):
    from celery_tenancy import Tenancy
    from celery_tenancy.surfaces.metrics import TenancyCollector

    tenancy, task_id, collector = Tenancy(fleet.app), fleet.work.delay("free-1").id, TenancyCollector(fleet.app)
    return {
        "queues()": lambda _: tenancy.queues(),
        "status()": lambda _: tenancy.status(task_id),
        "a metrics scrape": lambda _: list(collector.collect()),
        "tenants(50)": lambda _: tenancy.tenants(50),
    }


def compare_reads(fleet, count):
    """That reports cost no more with a large backlog than with a small one."""
    with fleet_of(OURS, tenancy_tiers=TIERS) as small:
        send_all(small.work, [(f"free-{number % 100}",) for number in range(1000)])
        sides = {f"at {count:,} tasks": reads(fleet), "at 1,000": reads(small)}
        for name in sides["at 1,000"]:
            compare(name, "calls/s", {side: partial(calls_a_second, sides[side][name], 0.3) for side in sides})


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
            done = fleet.cli("tenancy", *words.split())
            # 1 is for a problem that it found, such as a scratch Redis's lack of persistence.
            assert done.returncode <= 1 and "Traceback" not in done.stderr, done.stderr
        report("longest script of the command line's reports and clean", "ms", longest_script(client))
