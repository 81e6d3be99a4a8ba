import asyncio
import itertools

import redis
import redis.asyncio

from ..dashboard import browser

PROJECT = "benchmarks.projects.featured"


class Site:
    """One Redis. ``far`` is the fleet that is timed, and ``near`` prepares for it with no delay."""

    def __init__(self, far, near):
        from celery_tenancy import Tenancy

        self.far, self.near = far, near
        self.tenancy, self.near_tenancy, self.browser = Tenancy(far.app), Tenancy(near.app), browser(far.app)
        self.client, self.async_client = redis.from_url(far.entrance.url), redis.asyncio.from_url(far.entrance.url)
        self.loop, self._numbers = asyncio.new_event_loop(), itertools.count()

    def new_tenant(self):
        return f"pro-{next(self._numbers)}"

    def round_trips(self):
        return getattr(self.far.entrance, "round_trips", 0)

    def close(self):
        self.client.close()
        self.loop.run_until_complete(self.async_client.aclose())
        self.loop.close()


def plainly(call):
    """The row for ``call(site)``, which needs nothing prepared."""
    return lambda site: lambda: call(site)
