"""What replaying failures costs other tenants."""

import threading
import time

from tests.harness.processes import until

from .fleets import OURS, fail_all, fleet_of, send_all, start_worker
from .measuring import report, scaled
from .operating import longest_script


def replaying():
    """What replaying one tenant's failures costs the others."""
    from celery_tenancy import Tenancy

    count = scaled(100_000)
    with fleet_of(OURS, tenancy_failed_bytes="1 GiB") as fleet:
        tenancy, client = Tenancy(fleet.app), fleet.redis.client
        send_all(fleet.noop, [("free-flood",)] * count)
        fail_all(fleet.app)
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
