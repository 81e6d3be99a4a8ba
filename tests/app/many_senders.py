"""Sends from 100 greenlets at once, prints how many succeeded, and keeps its connections until its input ends."""

from gevent import monkey

monkey.patch_all()

import sys  # noqa: E402

import gevent  # noqa: E402
from celery import Celery  # noqa: E402

from celery_tenancy import Tenancy, TenantTask  # noqa: E402

app = Celery(broker=sys.argv[1], broker_pool_limit=5)


@app.task(base=TenantTask)
def work():
    pass


def send():
    return Tenancy(app).status(work.apply_async(tenant="acme").id).state


greenlets = gevent.joinall([gevent.spawn(send) for _ in range(100)], raise_error=True)
print(sum(each.value == "PENDING" for each in greenlets), flush=True)
sys.stdin.read()
