"""The package's tasks, and one that awaits."""

import asyncio

import celery_tenancy as ct
from tests.harness.fleet import configured_app
from tests.harness.history import record

from . import ours
from .loads import AWAITED_SECONDS


def make_app(config):
    app = ours.make_app(config)

    @app.task(name="waits", base=ct.TenantTask, tenant_key="tenant", shared=False)
    async def waits(tenant, mark):
        await asyncio.sleep(AWAITED_SECONDS)
        if mark:
            record(config["history"], "mark")

    return app


app = configured_app(make_app)
