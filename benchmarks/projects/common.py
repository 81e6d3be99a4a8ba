"""The task bodies that every contender runs."""

import time
from functools import partial

from celery import Celery, signals

from tests.harness.history import record


def base_app(config):
    app = Celery("bench", set_as_current=False)
    app.conf.update({"task_ignore_result": "result_backend" not in config, **config})
    note = partial(record, config["history"])
    signals.worker_ready.connect(lambda **_: note("ready"), weak=False)
    return app, note


def add_common_tasks(app, note, **options):
    @app.task(name="noop", shared=False, **options)
    def noop(tenant, mark=False, payload=None):
        if mark:
            note("mark")

    @app.task(name="work", shared=False, **options)
    def work(tenant, seconds=0, number=0):
        started = time.time()
        if seconds:
            time.sleep(seconds)
        note("ran", at=started, tenant=tenant, number=number, seconds=time.time() - started)
