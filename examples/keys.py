"""A sync that does not pile up, a burst of edits that is indexed once, and events that keep their order.

celery -A examples.keys worker
python -m examples.keys
"""

import os
import time

from celery import Celery, group

from celery_tenancy import Debounce, Ordered, TenantTask, Unique

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
app = Celery("keys", broker=REDIS_URL, backend=REDIS_URL)


@app.task(base=TenantTask, name="sync", tenant_key="account", unique=Unique(by="tenant"))
def sync(account):
    return f"{account} is in sync"


@app.task(base=TenantTask, name="reindex", tenant_key="account", debounce=Debounce(1, by="doc_id"))
def reindex(account, doc_id, version):
    return version


@app.task(base=TenantTask, name="apply_event", bind=True, tenant_key="account", ordered=Ordered(by="order_id"))
def apply_event(self, account, order_id, event):
    if event == "paid" and not self.request.retries:
        raise self.retry(countdown=0.5)  # "shipped" waits for it
    return time.time(), event


if __name__ == "__main__":
    tonight, now = sync.apply_async(("acme",), countdown=3600), sync.delay("acme")
    print("One sync, brought forward:", now.duplicate, tonight.get())

    edits = group(reindex.s("acme", 7, version) for version in (1, 2, 3)).delay()
    print("Versions indexed:", set(edits.get()))

    events = [apply_event.delay("acme", 42, event) for event in ("placed", "paid", "shipped")]
    print("Events applied:", *[event for _, event in sorted(result.get() for result in events)])
