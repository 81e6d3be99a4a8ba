"""Dramatiq and BullMQ, each running the no-op task. They are configured by the environment."""

import asyncio
import os
import sys

from tests.harness.history import record

URL, HISTORY = os.environ["PEER_URL"], os.environ["PEER_HISTORY"]


def noop(tenant, mark=False):
    if mark:
        record(HISTORY, "mark")


def calls(count, every):
    return [(f"free-{number % 100}", number % every == 0) for number in range(count)]


async def bullmq(action, *numbers):
    from bullmq import Queue, Worker

    async def process(job, token):
        noop(*job.data["args"])

    if action == "work":
        Worker("bench", process, {"connection": URL, "concurrency": 8})
        await asyncio.Event().wait()
    queue = Queue("bench", {"connection": URL})
    jobs = [{"name": "noop", "data": {"args": args}, "opts": {"removeOnComplete": True}} for args in calls(*numbers)]
    for start in range(0, len(jobs), 1000):
        await queue.addBulk(jobs[start : start + 1000])
    await queue.close()


if os.environ["PEER"] == "dramatiq":
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker

    dramatiq.set_broker(RedisBroker(url=URL))
    actor = dramatiq.actor(noop)
    if __name__ == "__main__":
        for args in calls(*map(int, sys.argv[2:])):
            actor.send(*args)
elif __name__ == "__main__":
    asyncio.run(bullmq(sys.argv[1], *map(int, sys.argv[2:])))
