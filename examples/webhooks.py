"""Webhooks for tiered tenants, sent through one vendor whose limit they all share.

celery -A examples.webhooks worker
uvicorn examples.webhooks:web
"""

import json
import math
import os
import urllib.error
import urllib.request

from celery import Celery
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.routing import Route

from celery_tenancy import InvalidTask, RateLimit, RateLimitError, RetryAfter, TenantTask

PLANS = {"acme": "pro"}

app = Celery("webhooks", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))
app.conf.tenancy_tiers = {
    "free": {"weight": 1, "enqueue_limit": "5/m"},
    "pro": {"weight": 5, "enqueue_limit": "1000/m"},
}
app.conf.tenancy_tier_resolver = PLANS.get

# The vendor counts events, so a call costs as many as it carries.
VENDOR = RateLimit("100/s", name="vendor", cost=lambda account, events: len(events))


@app.task(base=TenantTask, tenant_key="account", limits=[VENDOR])
def deliver(account, events):
    body = json.dumps({"account": account, "events": events}).encode()
    try:
        urllib.request.urlopen(os.environ["VENDOR_URL"], body, timeout=10).close()
    except urllib.error.HTTPError as error:
        if error.code == 429:
            raise RetryAfter(error.headers.get("Retry-After", 30), limit=VENDOR) from error
        raise


async def accept(request):
    try:
        await run_in_threadpool(deliver.delay, request.path_params["account"], await request.json())
    except RateLimitError as error:
        return JSONResponse({"error": str(error)}, 429, {"Retry-After": str(math.ceil(error.retry_after))})
    except (InvalidTask, json.JSONDecodeError) as error:
        return JSONResponse({"error": str(error)}, 400)
    return JSONResponse({}, 202)


web = Starlette(routes=[Route("/{account}/events", accept, methods=["POST"])])
