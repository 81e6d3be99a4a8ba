"""The same tasks on the package."""

import time

from celery import signals

import celery_tenancy as ct
from tests.harness.fleet import configured_app

from .common import add_common_tasks, base_app

# Limits are set, and checked for every task, but too high to bind.
LOOSE = {"concurrency": 1000, "rate_limit": "100000/s"}
TIERS = {"free": {"weight": 1, **LOOSE}, "pro": {"weight": 5, **LOOSE}, "enterprise": {"weight": 20, **LOOSE}}


def make_app(config):
    tiers = config.get("tenancy_tiers", TIERS)
    resolver = {"tenancy_tiers": tiers, "tenancy_tier_resolver": lambda tenant: tenant.partition("-")[0]}
    app, note = base_app({**resolver, **config})
    ours = {"base": ct.TenantTask, "tenant_key": "tenant"}
    add_common_tasks(app, note, **ours)

    @app.task(name="limited", shared=False, limits=[ct.RateLimit(config.get("rate", 1), name="shared")], **ours)
    def limited(tenant, number=0):
        note("ran", tenant=tenant, number=number)

    @app.task(name="listens", bind=True, shared=False, **ours)
    def listens(self, tenant, until_revoked=False):
        note("listening")
        self.abort_signal.wait()
        note("fired")
        while until_revoked and not self.is_aborted():
            time.sleep(0.001)
        note("stopped")

    class Sweep(ct.SlotProcessor):
        name, cycle, every, run_once, catch_up = "sweep", 0.288, 0.001, True, 288

        def fetch(self, slot):
            self.started = time.perf_counter()
            return range(*slot.range(0, config["items"]))

        def key(self, item):
            return item

        def process(self, item, slot):
            pass

        def on_batch_complete(self, slot):
            note("slot", seconds=time.perf_counter() - self.started, processed=slot.processed)

    if "items" in config:
        app.register_task(Sweep())
    if config.get("count_deliveries"):
        signals.task_prerun.connect(lambda **_: note("delivered"), weak=False)
        if config.get("tenancy_backlog") == "broker":
            # Each hold is one more publish, and so one more delivery.
            ct.signals.task_rate_limited.connect(lambda **_: note("delivered"), weak=False)
    return app


app = configured_app(make_app)
