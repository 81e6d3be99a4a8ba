"""A project with the manual's resolver, which is a lambda."""

import os

from celery import Celery

from celery_tenancy import TenantTask

app = Celery(
    "spawned", broker=os.environ.get("SPAWNED_URL"), backend=os.environ.get("SPAWNED_URL"), set_as_current=False
)
app.conf.tenancy_tiers = {"free": {}, "pro": {"weight": 5}}
app.conf.tenancy_tier_resolver = lambda tenant_id: {"acme": "pro"}.get(tenant_id)
app.conf.worker_pool_start_method = "spawn"


@app.task(base=TenantTask, name="tier_of", bind=True, tenant_key="account")
def tier_of(self, account):
    return self.tenant.tier


@app.task(base=TenantTask, name="asks")
def asks():
    return [tier_of(account) for account in ("acme", "beta")]
