"""One account's exports fill the pool, and another account's receipt still goes out in about a second.

celery -A examples.preemption worker --concurrency 2
python -m examples.preemption
"""

import os
import time

from celery import Celery

from celery_tenancy import Tenancy, TenantTask

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
app = Celery("preemption", broker=REDIS_URL, backend=REDIS_URL)


@app.task(base=TenantTask, name="export", bind=True, tenant_key="account", preemptible=True)
def export(self, account, pages):
    for page in range(self.last_checkpoint or 0, pages):
        time.sleep(0.1)  # stands for writing the page
        self.checkpoint(page + 1)


@app.task(base=TenantTask, name="send_receipt", tenant_key="account")
def send_receipt(account):
    pass


if __name__ == "__main__":
    tenancy = Tenancy(app)
    for _ in range(2):
        export.delay("acme", 6000)
    while tenancy.tenant("acme").running < 2:
        time.sleep(0.1)
    sent = time.monotonic()
    send_receipt.delay("globex").get()
    print(f"The receipt took {time.monotonic() - sent:.1f} s, beside two exports of ten minutes.")
    tenancy.cancel_all(tenant="acme")
