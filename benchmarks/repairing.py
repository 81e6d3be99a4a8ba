"""What replaying failures costs other tenants, and what counting usage costs Redis."""

import threading
import time

from tests.harness.processes import until

from .bench import OURS, alternating, fleet_of, report, send_all, start_worker
from .operating import longest_script
from .throughput import drain


def replaying(count=100_000):
    from celery_tenancy import Tenancy
    from celery_tenancy.model.outcomes import Failed
    from tests.harness.simulation import ScriptWorker

    with fleet_of(OURS, tenancy_failed_bytes="1 GiB") as fleet:
        tenancy, client = Tenancy(fleet.app), fleet.redis.client
        send_all(fleet.noop, [("free-flood",)] * count)
        failing = ScriptWorker(fleet.app)
        claims, error = failing.claim(64), Failed("HTTPError", "503", "Traceback" * 50)
        while claims:
            claims = failing.claim(64, [failing.settlement(claim, error) for claim in claims])
        failing.renew(lease=0)
        start_worker(fleet, pool="prefork", size=4)
        client.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
        replayed, waits, started = [], [], time.time()
        replayer = threading.Thread(target=lambda: replayed.append(tenancy.replay_all("free-flood")))
        replayer.start()
        while replayer.is_alive():
            sent = time.time()
            fleet.work.delay("free-quiet", 0, len(waits))
            waits.append(until(lambda: fleet.history("ran", number=len(waits)))[0].at - sent)
            time.sleep(0.2)
        assert replayed == [count]
        report(f"replaying {count:,} failures", "s", time.time() - started)
        report(f"longest of another tenant's {len(waits)} waits meanwhile", "ms", max(waits) * 1000)
        report("longest script meanwhile", "ms", longest_script(client))


def usage_cost():
    contenders = [lambda: drain(OURS, count=10_000).cpu, lambda: drain(OURS, count=10_000, tenancy_usage_ttl=0).cpu]
    report("Redis CPU a task, with usage", "µs", *alternating(contenders, 3), "without")
