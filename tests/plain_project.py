"""A project that has never heard of the package."""

from celery import Celery, signals

from tests.harness.fleet import configured_app
from tests.harness.history import record


def add(*values):
    return sum(values)


def make_app(config):
    app = Celery("plain", set_as_current=False)
    app.conf.update({key: value for key, value in config.items() if not key.startswith("tenancy")})
    app.task(name="add", shared=False)(add)
    signals.worker_ready.connect(lambda **_: record(config["history"], "ready"), weak=False)
    return app


app = configured_app(make_app)
