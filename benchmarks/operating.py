"""An operator's calls, with 10,000 tenants and a million waiting tasks."""

import time

from tests.harness.processes import until

from .bench import OURS, fleet_of, per_call, report, send_all, start_worker

TIERS = {"free": {"rate_limit": "1/h"}, "pro": {"weight": 5}}


def read_costs(fleet, tenancy):
    from celery_tenancy.surfaces.metrics import TenancyCollector

    task_id, collector = fleet.work.delay("free-1").id, TenancyCollector(fleet.app)
    reads = {
        "queues()": tenancy.queues,
        "status()": lambda: tenancy.status(task_id),
        "a metrics scrape": lambda: list(collector.collect()),
        "tenants(50)": lambda: tenancy.tenants(50),
    }
    return {
        name: min(per_call(lambda _, read=read: read(), 50) for _ in range(5)) * 1000 for name, read in reads.items()
    }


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
    from celery_tenancy import Tenancy

    with fleet_of(OURS, tenancy_tiers=TIERS) as fleet:
        tenancy, client = Tenancy(fleet.app), fleet.redis.client
        client.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
        send_all(fleet.work, [(f"free-{number % 100}",) for number in range(1000)])
        small = read_costs(fleet, tenancy)
        send_all(fleet.work, ((f"free-{number % 10_000}",) for number in range(899_000)))
        send_all(fleet.work, [("free-flood",)] * 100_000)
        report("longest script while sending a million", "ms", longest_script(client))
        report("Redis memory a waiting task", "bytes", client.info("memory")["used_memory"] / 10**6)
        for name, cost in read_costs(fleet, tenancy).items():
            report(f"{name} at a million tasks", "ms", cost, small[name], "at 1,000")

        start_worker(fleet, pool="prefork", size=4)
        until(lambda: len(fleet.history("ran")) > 10_000, timeout=60, pause=0.5)
        report("longest script while 10,000 tenants reach their limit", "ms", longest_script(client))
        send_all(fleet.work, [("pro-busy", 0.02)] * 20_000)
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
        assert tenancy.clear("free-flood") == 99_999
        elapsed = time.time() - started
        report("clearing 100,000 tasks", "s", elapsed)
        report("longest script meanwhile", "ms", longest_script(client))
        report(
            "other tenants' tasks meanwhile, of 200 a second",
            "a second",
            (len(fleet.history("ran")) - others) / elapsed,
        )

        tenancy.pause("pro-busy")
        version = per_call(lambda _: fleet.cli("report"), 2)
        for words in (
            "status",
            "tenants",
            "tenants --json",
            "why x",
            "limits",
            "slots",
            "doctor",
            "metrics",
            "clean --all -y",
        ):
            seconds = per_call(lambda _, words=words: fleet.cli("tenancy", *words.split()), 1)
            report(f"celery tenancy {words}", "s", seconds, version, "celery report")
        report("longest script of those commands", "ms", longest_script(client))
