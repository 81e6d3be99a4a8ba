import time
from functools import partial

from celery import Celery, signals

import celery_tenancy as ct
from tests.harness.fleet import configured_app
from tests.harness.history import record

CAPS, RATE, VENDOR_RATE = {"free": 1, "pro": 3}, 30, 150
TIERS = {
    "free": {"concurrency": CAPS["free"], "rate_limit": f"{RATE}/s"},
    "pro": {"weight": 5, "concurrency": CAPS["pro"]},
}


def make_app(config):
    app = Celery("chaos", set_as_current=False)
    app.conf.update(config, tenancy_tiers=TIERS, tenancy_tier_resolver=lambda tenant: tenant.partition("-")[0])
    note = partial(record, config["history"])
    signals.worker_ready.connect(lambda **_: note("ready"), weak=False)

    def step(self, family, part, seconds=0, retries=0, cost=0):
        """A family is one send: a task, a chain or a chord."""
        fields = {"family": family, "part": part, "tenant": self.tenant, "retries": self.request.retries, "cost": cost}
        note("start", **fields)
        time.sleep(seconds)
        note("end", **fields)
        if self.request.retries < retries:
            raise self.retry(countdown=0.05)

    options = {"base": ct.TenantTask, "bind": True, "shared": False, "max_deliveries": 50}
    app.task(name="step", ignore_result=True, **options)(step)
    app.task(name="member", **options)(step)
    vendor = ct.RateLimit(f"{VENDOR_RATE}/s", name="vendor", cost="cost")
    app.task(name="vendor", ignore_result=True, limits=[vendor], **options)(step)
    return app


app = configured_app(make_app)
