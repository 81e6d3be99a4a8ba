"""The tasks on other task queues, each with its defaults. The environment says which, and where its Redis is."""

import asyncio
import os
import sys

from tests.harness.history import record

from .loads import AWAITED_SECONDS, calls

PEER, URL, HISTORY = os.environ["PEER"], os.environ["PEER_URL"], os.environ["PEER_HISTORY"]


def noop(tenant, mark=False):
    if mark:
        record(HISTORY, "mark")


async def waits(tenant, mark=False):
    await asyncio.sleep(AWAITED_SECONDS)
    noop(tenant, mark)


if PEER == "potatoq":
    from potatoq import Potatoq

    app = Potatoq("bench", broker=URL)
    senders = {"noop": app.task(name="noop")(noop).delay}
elif PEER == "dramatiq":
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker
    from dramatiq.middleware import AsyncIO

    broker = RedisBroker(url=URL)
    broker.add_middleware(AsyncIO())
    dramatiq.set_broker(broker)
    senders = {"noop": dramatiq.actor(noop).send, "waits": dramatiq.actor(waits).send}
elif PEER == "taskiq":
    from taskiq_redis import RedisStreamBroker

    # The broker that acknowledges, so that like the others it loses no task with its worker.
    broker = RedisStreamBroker(URL, consumer_id="0")
    senders = {"waits": broker.task("waits")(waits).kiq}
elif PEER == "bullmq":
    from bullmq import Queue, Worker

    async def process(job, token):
        noop(*job.data["args"])

    async def work():
        Worker("bench", process, {"connection": URL, "concurrency": 8})
        await asyncio.Event().wait()

    if sys.argv[1] == "work":
        asyncio.run(work())
    queue = Queue("bench", {"connection": URL})
    senders = {"noop": lambda *args: queue.add("noop", {"args": args}, {"removeOnComplete": True})}


async def send(task, count):
    for args in calls(int(count)):
        if asyncio.iscoroutine(sending := senders[task](*args)):
            await sending


if __name__ == "__main__":
    asyncio.run(send(*sys.argv[2:]))
