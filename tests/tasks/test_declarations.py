import sys

import pytest
from celery import Celery, Task

from celery_tenancy import AbortableTask, ConfigurationError, RateLimit, TenantTask


@pytest.fixture
def app():
    return Celery(broker="memory://", set_as_current=False)


def declare(app, **options):
    def deliver(account):
        pass

    return app.task(name="deliver", shared=False, lazy=False, **options)(deliver)


class OwnStrategy(Task):
    """As celery-batches' ``Batches`` has it."""

    def Strategy(self, task, app, consumer):
        pass


@pytest.mark.patch("Celery._task_from_fun")
@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({"limits": [RateLimit("1/s")]}, "RateLimitedTask"),
        ({"limits": RateLimit("1/s"), "base": OwnStrategy}, "RateLimitedTask"),
        ({"limits": ["1/s"], "base": AbortableTask}, "RateLimitedTask"),
        ({"tenant_key": "account"}, "TenantTask"),
        ({"tenant_key": lambda account: account}, "TenantTask"),
        ({"max_deliveries": 1}, "AbortableTask"),
    ],
)
def test_an_option_without_its_base_is_an_error(app, options, needed):
    with pytest.raises(ConfigurationError, match=f"deliver: {next(iter(options))} needs base={needed}"):
        declare(app, **options)


@pytest.mark.patch("Celery.register_task")
def test_so_it_is_on_a_class(app):
    class Deliver(Task):
        name, tenant_key = "deliver", "account"

        def run(self, account):
            pass

    with pytest.raises(ConfigurationError, match="deliver: tenant_key needs base=TenantTask"):
        app.register_task(Deliver())


def test_another_base_may_use_the_same_names(app):
    class Metered(Task):
        limits, tenant_key = None, None

    assert declare(app, base=Metered, limits={"pages": 5}, tenant_key="account").limits == {"pages": 5}


@pytest.mark.parametrize("bases", [(TenantTask, OwnStrategy), (OwnStrategy, TenantTask)])
def test_a_base_with_its_own_strategy_cannot_be_mixed_in(app, bases):
    with pytest.raises(ConfigurationError, match="deliver: OwnStrategy has a Strategy of its own"):
        declare(app, base=type("Mixed", bases, {}))


def test_an_async_generator_is_refused(app):
    async def stream():
        yield

    with pytest.raises(ConfigurationError, match="stream is an asynchronous generator"):
        app.task(name="stream", base=TenantTask, shared=False, lazy=False)(stream)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
@pytest.mark.parametrize("bind", [False, True])
def test_an_annotation_may_name_what_only_type_checkers_import(app, bind):
    def deliver(*_, account: OnlyForTypeCheckers) -> OnlyForTypeCheckers:  # noqa: F821
        return account

    async def crawl(*_, account: OnlyForTypeCheckers):  # noqa: F821
        return account

    for function in (deliver, crawl):
        task = app.task(base=TenantTask, bind=bind, tenant_key="account", shared=False)(function)
        assert task.apply(kwargs={"account": "acme"}).get() == "acme"
