"""A store with two tenants' waiting and failed tasks, under the test kit, and the dashboard on it."""

import contextlib
import html
import re
from types import SimpleNamespace

import pytest
from werkzeug.test import Client

from celery_tenancy import RateLimit, SlotProcessor
from celery_tenancy.web import ALL_TENANTS, Access, dashboard
from tests.features.conftest import Shop

TIERS = {"free": {"weight": 1, "rate_limit": "100/h", "max_backlog": 500}, "pro": {"weight": 5}}
OPERATOR = Access(user="ann", tenant=ALL_TENANTS, write=True, arguments=True)
CUSTOMER = Access(user="bob", tenant="acme", write=True, arguments=True)
SAME_SITE = {"Sec-Fetch-Site": "same-origin"}
HOSTILE = "<img src=x onerror=alert(1)>\"'/../&id=x#\n{{7*7}}\u202e"


def text_of(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


@pytest.fixture
def world():
    with contextlib.ExitStack() as stack:
        shop = Shop(stack, tenancy_tiers=TIERS, tenancy_default_tier="free", tenancy_tier_resolver={}.get)

        @shop.task(limits=[RateLimit("50/h", name="vendor")])
        def deliver(account, note):
            if note.startswith("fail"):
                raise ValueError(f"text-of-{note}")

        class Digest(SlotProcessor):
            name, cycle, every = "digest", 3600, 60

            def fetch(self, slot):
                raise ValueError("slot-secret")

            def process(self, item, slot):
                pass

        digest, fleet = shop.app.register_task(Digest()), shop.open()
        failed = {each: deliver.delay(each, f"fail-{each}-secret").id for each in ("acme", "globex")}
        fleet.run(throw=False)
        waiting = {each: [deliver.delay(each, f"{each}-secret-{n}").id for n in range(3)] for each in failed}

        def client(access=OPERATOR):
            return Client(dashboard(shop.app, authorize=lambda request: access))

        yield SimpleNamespace(**locals(), app=shop.app, tenancy=fleet.tenancy)
        stack.callback(fleet.tenancy.reset_slots, "digest")


def fail_a_slot(world):
    for _ in range(20):
        world.digest.delay()
        world.fleet.run(throw=False, duration=60)
        if world.tenancy.slots()[0].failed:
            return
    pytest.fail("No slot failed.")


def pages_of(world, tenant="acme"):
    return [
        *("/", "/?period=day", "/tenants", "/tenants?q=e", f"/tenant?id={tenant}", "/tasks", "/failures"),
        *(f"/task?id={world.waiting[tenant][0]}", f"/task?id={world.failed[tenant]}", "/tasks?q=secret"),
        *("/queues", "/limits", "/slots", "/log"),
    ]
