"""The tests' project, with ``async def`` tasks."""

import asyncio
import os
from functools import partial
from pathlib import Path

from celery import current_task

import celery_tenancy as ct
from tests import project
from tests.harness.fleet import configured_app
from tests.harness.history import record


async def tier_from_name(tenant):
    await asyncio.sleep(0)
    return project.tier_from_name(tenant)


def make_app(config):
    app = project.make_app({"tenancy_tier_resolver": tier_from_name, **config})
    task = partial(app.task, shared=False, base=ct.TenantTask, bind=True)
    note = partial(record, config["history"])
    present = set()

    def seen_by(self):
        return [self.request.id, current_task.request.id, self.tenant, self.tenant and self.tenant.tier]

    @task(name="meets", tenant_key="account")
    async def meets(self, account, party=1):
        """Ends only once ``party`` of them are running at once."""

        async def in_a_subtask():
            await asyncio.sleep(0)
            return seen_by(self)

        present.add(self.request.id)
        while len(present) < party:
            await asyncio.sleep(0.01)
        views = await asyncio.gather(in_a_subtask(), asyncio.to_thread(seen_by, self))
        return [seen_by(self), *views]

    @task(name="which_loop")
    async def which_loop(self):
        loop = asyncio.get_running_loop()
        loop.uses = getattr(loop, "uses", 0) + 1
        return [os.getpid(), loop.uses]

    @task(name="runs_coroutine")
    def runs_coroutine(self):
        async def inside():
            return [self.request.id, getattr(asyncio.get_running_loop(), "uses", 0)]

        assert asyncio._get_running_loop() is None
        return self.abort_signal.run(inside())

    @task(name="sends")
    async def sends(self):
        keyed = app.tasks["keyed"]
        sent = [await app.tasks["work"].adelay(), keyed.delay("enterprise-1"), await keyed.adelay("enterprise-2")]
        return [each.id for each in sent]

    @task(name="calls")
    async def calls(self):
        inner = await asyncio.gather(meets("enterprise-1"), meets("free-1"))
        return [views[0][2:] for views in inner], seen_by(self)

    @task(name="stumbles", autoretry_for=(KeyError,), default_retry_delay=0)
    async def stumbles(self):
        runs = self.last_checkpoint or 0
        await self.acheckpoint(runs + 1)
        if runs == 0:
            raise KeyError("planned")
        if runs == 1:
            raise self.retry(countdown=0)
        if runs == 2 and not self.request.is_eager:
            raise ct.RetryAfter(0)
        return [runs, self.request.retries, self.tenant]

    @task(name="raises")
    async def raises(self, what):
        if what == "cancelled":
            asyncio.current_task().cancel()
            await asyncio.sleep(60)
        if what == "retry in a group" and not self.request.retries:

            async def retry():
                raise self.retry(countdown=0)

            async with asyncio.TaskGroup() as group:
                group.create_task(retry())
        return self.request.retries

    async def sleeps(self, how="sleep", gate=None):
        note("start", id=self.request.id, checkpoint=self.last_checkpoint)
        try:
            if how == "scope":
                await self.acheckpoint("waiting")
                async with self.abort_signal.scope():
                    await asyncio.sleep(60)
            while not (gate and Path(config["folder"], gate).exists()):
                try:
                    await asyncio.sleep(0.01)
                except asyncio.CancelledError:
                    note("cancelled", id=self.request.id)
                    if how == "gives up":
                        return "partial"
                    if how != "stubborn":
                        raise
            return self.abort_signal.reason
        finally:
            note("end", id=self.request.id)

    task(name="sleeps")(sleeps)
    task(name="sleeps_briefly", soft_time_limit=0.2)(sleeps)
    task(name="sleeps_again", autoretry_for=(Exception,), default_retry_delay=0, max_retries=1)(sleeps)
    return app


app = configured_app(make_app)
