"""A task that awaits, on the package, Taskiq and Dramatiq. The peers are configured by the environment."""

import asyncio
import os
import sys

from tests.harness.fleet import configured_app
from tests.harness.history import record

PEER = os.environ.get("PEER")


def make_app(config):
    import celery_tenancy as ct

    from . import ours

    app = ours.make_app(config)

    @app.task(name="waits", base=ct.TenantTask, tenant_key="tenant", shared=False)
    async def waits(tenant, seconds, mark):
        await asyncio.sleep(seconds)
        if mark:
            record(config["history"], "mark")

    return app


async def waits(tenant, seconds, mark):
    await asyncio.sleep(seconds)
    if mark:
        record(os.environ["PEER_HISTORY"], "mark")


def calls(count, seconds, every):
    return [(f"free-{number % 100}", float(seconds), number % int(every) == 0) for number in range(int(count))]


async def send_with_taskiq():
    for args in calls(*sys.argv[1:]):
        await task.kiq(*args)


if PEER == "taskiq":
    from taskiq_redis import RedisStreamBroker

    # The broker that acknowledges, so that like the other two it loses no task with its worker.
    broker = RedisStreamBroker(os.environ["PEER_URL"], consumer_id="0")
    task = broker.task("waits")(waits)
    if __name__ == "__main__":
        asyncio.run(send_with_taskiq())
elif PEER == "dramatiq":
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker
    from dramatiq.middleware import AsyncIO

    broker = RedisBroker(url=os.environ["PEER_URL"])
    broker.add_middleware(AsyncIO())
    dramatiq.set_broker(broker)
    actor = dramatiq.actor(waits)
    if __name__ == "__main__":
        for args in calls(*sys.argv[1:]):
            actor.send(*args)
else:
    app = configured_app(make_app)
