"""What tests must know of the scripts and the stored format. Tests take it from here, and name no key or script."""

from celery import Celery

from celery_tenancy.app.extension import extension_of
from celery_tenancy.control.endings import Endings
from celery_tenancy.control.results import Results
from celery_tenancy.store import clock, work
from celery_tenancy.store.policy import Policy
from celery_tenancy.store.scripts import script

SEND_SCRIPT, CLAIM_SCRIPT, START_SCRIPT = map(script, ("send/enqueue", "worker/claim", "worker/start"))

#: Part of each request in which a worker gives a task back.
GIVING_BACK = b"Returned"


def store_on(server):
    """The store that an app with default settings has on this Redis."""
    return extension_of(Celery(broker=server.url, set_as_current=False)).store


def dismiss_workers(app, queues):
    """Does for the dead workers of these queues what a worker does as it leaves."""
    extension = extension_of(app)
    store, policy = extension.store, Policy.of(extension.settings, [])
    for worker in store.records("workers"):
        while not work.renew(store, work.Registration(worker, worker, policy, "redis"), lease=0).wait:
            pass
    # Until no result is still lent to one of them for writing.
    clock.advance(store, 3600)
    Endings(app, store, extension.queues, Results(app), 1).store_results(queues)


def package_keys(client):
    """The package's keys, under the default prefix and in any format."""
    return set(client.scan_iter("*tenancy*", count=1000))


def stores_text(client, text):
    """Whether ``text`` is in the name or the value of any of the package's keys."""
    client.config_set("rdbcompression", "no")
    return any(text.encode() in key + (client.dump(key) or b"") for key in package_keys(client))
