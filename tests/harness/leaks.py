"""The check that ends every test that has a Redis: with no work left, no key of that work may be left."""

from celery import Celery
from kombu.exceptions import OperationalError

from celery_tenancy import ConfigurationError, Tenancy
from celery_tenancy.app.extension import extension_of

from .internals import dismiss_workers
from .keys import stray_keys


def strays_of(app):
    store = extension_of(app).store
    with store.client() as client:
        return stray_keys(client, store.prefix)


def _without_open_slots(names):
    """A processor whose worker was stopped within a slot keeps that one slot's keys."""
    open_slots = {name.split(":", 2)[2]: name for name in names if name.startswith("slot_keys:")}
    return [name for name in names if name not in open_slots.values()]


def leaked_keys(config):
    """Cancels the work of the app with these settings, and names the keys that outlast it. No worker may be running."""
    # With no result backend, since storing the results is most of what cancelling costs.
    with Celery(set_as_current=False, changes={**config, "result_backend": None}) as app:
        try:
            if not strays_of(app):
                return []
        except (OperationalError, ConfigurationError):
            # The test took its Redis away, or is about settings that name none.
            return []
        tenancy = Tenancy(app)
        dismiss_workers(app, [queue.name for queue in tenancy.queues()])
        for queue in tenancy.queues():
            tenancy.cancel_all(queue=queue.name)
        return _without_open_slots(strays_of(app))
