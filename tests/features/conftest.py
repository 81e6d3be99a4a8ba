"""These tests run the real scripts and the real worker logic under the test kit, whose clock they move."""

import contextlib

import pytest
from celery import Celery

from celery_tenancy import TenantTask
from celery_tenancy.app.extension import extension_of
from celery_tenancy.testing import Fleet
from tests.harness.keys import stray_keys


class Shop:
    def __init__(self, stack, **settings):
        self._stack = stack
        self.app = Celery("shop", broker="redis://unused.invalid", backend="cache+memory://", set_as_current=False)
        self.app.conf.update(settings)

    def task(self, **options):
        def register(function):
            function.__name__ = options.get("name", function.__name__)
            defaults = {"base": TenantTask, "tenant_key": "account", "name": function.__name__, "shared": False}
            return self.app.task(**{**defaults, **options})(function)

        return register

    def open(self, **options):
        fleet = self._stack.enter_context(Fleet(self.app, **options))
        self._stack.callback(self._assert_tidy, fleet)
        return fleet

    def _assert_tidy(self, fleet):
        for queue in fleet.tenancy.queues():
            fleet.tenancy.cancel_all(queue=queue.name)
            fleet.tenancy.discard_all(queue=queue.name)
        fleet.run()
        with extension_of(self.app).store.client() as client:
            assert stray_keys(client) == []


@pytest.fixture
def make_shop():
    with contextlib.ExitStack() as stack:
        yield lambda **settings: Shop(stack, **settings)


@pytest.fixture
def shop(make_shop):
    return make_shop()
