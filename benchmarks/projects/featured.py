"""The package's tasks, and one for each feature. Each of those writes a mark when it is done."""

import time
from functools import partial

import celery_tenancy as ct
from tests.harness.fleet import configured_app
from tests.harness.history import record

from . import ours


def make_app(config):
    app = ours.make_app({"task_ignore_result": True, **config})
    note = partial(record, config["history"])
    task = partial(app.task, base=ct.TenantTask, bind=True, tenant_key="tenant", shared=False)
    tokens = ct.RateLimit("1000000/s", name="tokens", cost=100)

    def marks(self, tenant, key=0, body=None):
        note("mark")

    for name, options in {
        "bare": {},
        "stored": {"ignore_result": False},
        "fails": {"queue": "failing"},
        "unique": {"unique": ct.Unique(by="key")},
        "debounced": {"debounce": ct.Debounce(0.001, by="key")},
        "ordered": {"ordered": ct.Ordered(by="key")},
        "rated": {"limits": [ct.RateLimit("1000000/s", by="key", name="rated")]},
        "capped": {"limits": [ct.ConcurrencyLimit(1, by="key", name="capped")]},
    }.items():
        task(name=name, **options)(marks)

    @task(name="awaits")
    async def awaits(self, tenant, key):
        note("mark")

    @task(name="costs", limits=[tokens])
    def costs(self, tenant, key):
        self.report_cost(tokens, 50)
        note("mark")

    @task(name="acosts", limits=[tokens])
    async def acosts(self, tenant, key):
        await self.areport_cost(tokens, 50)
        note("mark")

    @task(name="saves")
    def saves(self, tenant, key, size=10):
        self.checkpoint(self.last_checkpoint or "x" * size)
        note("mark")

    @task(name="asaves")
    async def asaves(self, tenant, key):
        await self.acheckpoint(key)
        note("mark")

    @task(name="retries")
    def retries(self, tenant, key):
        if not self.request.retries:
            raise self.retry(countdown=0)
        note("mark")

    @task(name="defers")
    def defers(self, tenant, key):
        if not self.retry_after_count:
            raise ct.RetryAfter(0)
        note("mark")

    @task(name="hogs", preemptible=True)
    def hogs(self, tenant):
        note("hogging")
        while True:
            self.checkpoint(0)
            time.sleep(0.1)

    class Digest(ct.SlotProcessor):
        name, cycle, every, items = "digest", "hour", 3600, 0

        def fetch(self, slot):
            return range(self.items)

        def key(self, item):
            return item

        def process(self, item, slot):
            pass

    app.register_task(Digest())
    return app


app = configured_app(make_app)
