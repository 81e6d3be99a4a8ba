"""Tasks with keys, and a preemptible one."""

import os
import signal
import time
from functools import partial

import celery_tenancy as ct
from tests.harness.admission import admitted_at
from tests.harness.fleet import configured_app

from .common import base_app

QUIET, MAX_WAIT = 0.2, 1


def make_app(config):
    app, note = base_app(config)
    task = partial(app.task, base=ct.TenantTask, bind=True, tenant_key="tenant", shared=False)

    @task(name="sync", unique=ct.Unique())
    def sync(self, tenant, key=0):
        admitted = admitted_at()
        time.sleep(0.005)
        note("ran", id=self.request.id, admitted=admitted)

    @task(name="doomed", unique=ct.Unique(until="end"), max_deliveries=2)
    def doomed(self, tenant):
        if tenant == "last delivery":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)

    @task(name="reindex", debounce=ct.Debounce(QUIET, by="tenant", max_wait=MAX_WAIT))
    def reindex(self, tenant, version):
        note("ran", version=version, admitted=admitted_at())

    @task(name="event", ordered=ct.Ordered(by="key"), max_deliveries=100)
    def event(self, tenant, key, number, retries):
        note("start", key=key, number=number)
        is_done = self.request.retries >= retries
        note("end", key=key, number=number, is_done=is_done)
        if not is_done:
            raise self.retry(countdown=0.01)

    def noop(self, tenant, key, mark):
        if mark:
            note("mark")

    task(name="unordered")(noop)
    task(name="ordered", ordered=ct.Ordered(by="key"))(noop)

    @task(name="export", preemptible=True)
    def export(self, tenant):
        for page in range(self.last_checkpoint or 0, 6000):
            time.sleep(0.1)
            note("page", id=self.request.id, page=page)
            self.checkpoint(page + 1)

    ct.signals.task_aborted.connect(lambda reason, **_: note("aborted", reason=reason), weak=False)
    return app


app = configured_app(make_app)
