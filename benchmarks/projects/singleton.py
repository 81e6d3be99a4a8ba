"""The unique task on celery-singleton."""

from celery_singleton import Singleton

from .common import base_app


def make_app(config):
    app, _ = base_app({"singleton_backend_url": config["broker_url"], **config})

    @app.task(name="sync", base=Singleton, shared=False)
    def sync(tenant, key=0):
        pass

    return app
