"""A small shop with tiers, limits, failures and slot processors, for the dashboard to show."""

import random
import time

import celery_tenancy as ct
from tests.harness.fleet import configured_app

from .common import base_app

TIERS = {
    "free": {"weight": 1, "rate_limit": "900/m", "max_backlog": 5000},
    "pro": {"weight": 5, "concurrency": 6, "enqueue_limit": "6000/m"},
    "enterprise": {"weight": 20},
}
PLANS = {
    **dict.fromkeys(["northwind", "contoso"], "enterprise"),
    **dict.fromkeys(["acme", "globex", "initech"], "pro"),
    **dict.fromkeys(["bulk-mailer", "hooli", "tiny-shop", "side-project", "corner-bakery"], "free"),
}


class HTTPError(Exception):
    pass


def make_app(config):
    app, _ = base_app({"tenancy_tiers": TIERS, "tenancy_tier_resolver": PLANS.get, **config})
    app.conf.task_routes = {"export_report": {"queue": "reports"}}
    options = {"base": ct.TenantTask, "tenant_key": "account", "shared": False}
    tokens = ct.RateLimit("60000/m", name="llm-tokens", cost="tokens")
    exports = ct.ConcurrencyLimit(1, by="account", name="exports")

    @app.task(name="deliver_webhook", autoretry_for=[TimeoutError], max_retries=1, default_retry_delay=20, **options)
    def deliver_webhook(account, order):
        time.sleep(random.uniform(0.05, 0.4))
        if random.random() < (0.2 if account == "globex" else 0.004):
            raise HTTPError(f"502 Bad Gateway from https://{account}.example/hooks")
        if random.random() < 0.03:
            raise TimeoutError("No answer within 10 s.")

    @app.task(name="summarize", limits=[tokens], **options)
    def summarize(account, tokens):
        time.sleep(tokens / 3000)

    @app.task(name="export_report", bind=True, limits=[exports], **options)
    def export_report(self, account, pages):
        for page in range(self.last_checkpoint or 0, pages):
            time.sleep(0.5)
            self.checkpoint(page + 1)

    class Digest(ct.SlotProcessor):
        name, cycle, every = "digest", 600, 5

        def fetch(self, slot):
            return range(*slot.range(0, 12_000))

        def process(self, item, slot):
            pass

    class Backfill(Digest):
        name, cycle, every, run_once = "backfill-addresses", 300, 10, True

        def process(self, item, slot):
            if item == 1000:
                raise ValueError("Row 1000 has no postcode.")

    app.register_task(Digest())
    app.register_task(Backfill())
    return app


app = configured_app(make_app)
