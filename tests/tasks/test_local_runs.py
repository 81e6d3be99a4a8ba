"""Tasks that are called as functions, or run eagerly. None of this needs Redis."""

import asyncio
import functools
import logging
import multiprocessing
import pickle
import threading

import pytest
from celery import Celery
from pydantic import BaseModel

from celery_tenancy import (
    Aborted,
    AbortSignal,
    InvalidTask,
    RateLimit,
    TenantLogFilter,
    TenantTask,
    current_tenant,
    tenant_context,
)
from tests.conftest import TIERS


@pytest.fixture
def plans():
    return {}


@pytest.fixture
def app(plans):
    app = Celery(broker="memory://", set_as_current=False, task_cls=TenantTask)
    app.conf.update(
        task_always_eager=True, task_eager_propagates=True, tenancy_tiers=TIERS, tenancy_tier_resolver=plans.get
    )
    app.task = functools.partial(app.task, shared=False)
    return app


@pytest.fixture
def whoami(app):
    @app.task(bind=True, tenant_key="account")
    async def whoami(self, account):
        await asyncio.sleep(0)
        return self.tenant, self.tenant.tier

    return whoami


def test_one_run_does_not_get_the_tier_of_the_one_before(app, plans):
    @app.task(bind=True, tenant_key="account")
    def tier(self, account):
        return pickle.loads(pickle.dumps(self.tenant)).tier

    for plan in ("pro", "enterprise", None):
        plans["acme"] = plan
        assert tier.delay("acme").get() == tier("acme") == (plan or "free")


@pytest.mark.parametrize(("user", "tokens"), [("ann", 11), ("ann", -1), (object(), 1)])
def test_an_eager_send_refuses_what_a_real_one_would(app, user, tokens):
    @app.task(limits=[RateLimit("10/s", by="user", cost="tokens")])
    def spend(user, tokens):
        return tokens

    assert spend.delay("ann", 10).get() == 10
    with pytest.raises(InvalidTask):
        spend.apply([user, tokens])


def test_an_async_task_runs_however_it_is_started(whoami, plans):
    plans["acme"], expected = "pro", ("acme", "pro")

    async def view():
        return [await whoami("acme"), whoami.delay("acme").get(), (await whoami.adelay("acme")).get()]

    assert whoami("acme") == whoami.delay("acme").get() == expected
    assert asyncio.run(view()) == [expected] * 3


def test_an_eager_async_task_sends_another(app, whoami):
    @app.task
    async def outer():
        return whoami.delay("a").result[0], (await whoami.adelay("b")).result[0]

    assert outer.delay().get() == ("a", "b")


def test_a_class_has_async_methods(app):
    failures = []

    class Base(TenantTask):
        async def run(self):
            return self.request.retries

        async def on_failure(self, error, *_):
            failures.append(error.args)

    class Flaky(Base):
        name, autoretry_for, max_retries = "flaky", (KeyError,), 2

        async def run(self):
            raise KeyError(await super().run())

    app.conf.task_eager_propagates = False
    assert app.register_task(Flaky()).delay().failed()
    assert failures == [(2,)]


def test_a_decorator_may_hide_that_a_task_is_async(app):
    async def hidden():
        return "ran"

    @app.task
    def task():
        return hidden()

    assert task.delay().get() == task() == "ran"


class Order(BaseModel):
    number: int


def test_pydantic_converts_both_ways(app):
    @app.task(pydantic=True)
    async def following(order: Order) -> Order:
        return Order(number=order.number + 1)

    assert following.delay({"number": 1}).get() == {"number": 2}


def test_a_coroutine_that_outlives_its_task_sees_no_later_request(app):
    @app.task(bind=True)
    async def leaves(self, look=None):
        if look:
            self.go.set()
            return await self.left

        async def later():
            await self.go.wait()
            return self.request.id, current_tenant()

        self.go = asyncio.Event()
        self.left = asyncio.ensure_future(later())

    leaves.apply(tenant="first")
    assert leaves.apply([True], tenant="second").get() == (None, "first")


def test_a_forked_child_gets_a_loop_of_its_own(whoami):
    whoami("parent")
    child = multiprocessing.get_context("fork").Process(target=whoami, args=["child"], daemon=True)
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
    assert whoami("parent")[0] == "parent"


def test_adelay_leaves_the_loop_free(app):
    turned = threading.Event()

    @app.task
    def task():
        return turned.wait(20)

    async def view():
        asyncio.get_running_loop().call_soon(turned.set)
        return (await task.adelay()).get()

    assert asyncio.run(view())


def test_a_scope_raises_aborted_only_for_its_own_cancellation():
    async def block(signal, stop, swallow=False):
        async with signal.scope(), signal.scope():
            stop()
            try:
                await asyncio.sleep(20)
            except asyncio.CancelledError:
                if not swallow:
                    raise

    async def scenario():
        for swallow in (False, True):
            signal = AbortSignal()
            with pytest.raises(Aborted, match="shutdown"):
                await block(signal, functools.partial(signal.fire, "shutdown"), swallow)
        with pytest.raises(Aborted):
            await block(signal, lambda: pytest.fail("The block was entered."))
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(block(AbortSignal(), lambda: asyncio.current_task().cancel()))

    asyncio.run(scenario())


def test_the_log_filter(app, caplog):
    log = logging.getLogger("shop")
    caplog.handler.addFilter(log_filter := TenantLogFilter(default="-"))

    @app.task(tenant_key="account")
    async def speaks(account):
        log.warning("in a task")

    try:
        speaks.delay("acme")
        with tenant_context("forged\nline"):
            log.warning("in a context")
            log.warning("with its own", extra={"tenant": "given"})
        log.warning("outside")
    finally:
        caplog.handler.removeFilter(log_filter)
    assert [each.tenant for each in caplog.records if each.name == "shop"] == ["acme", "forged\\nline", "given", "-"]
