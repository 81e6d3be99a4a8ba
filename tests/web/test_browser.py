"""The dashboard in Chromium."""

import contextlib
import io
import shutil
from dataclasses import replace

import pytest
from celery import Celery

from celery_tenancy.web import dashboard
from tests.harness.processes import PATIENCE, until

from .conftest import CUSTOMER, HOSTILE, OPERATOR, fail_a_slot, pages_of
from .mounts import MOUNTS, PATH, configure_django, serve_wsgi

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


class Tab:
    def __init__(self, page, root):
        self.page, self.root = page, root

    def go(self, path):
        return self.page.goto(self.root + path)

    def press(self, name, within=""):
        area = self.page.locator(within or "main")
        target = area.get_by_role("button", name=name, exact=True).or_(area.get_by_role("link", name=name, exact=True))
        with self.page.expect_navigation():
            target.click()

    def fill(self, **fields):
        for name, value in fields.items():
            self.page.fill(f"[name={name}]", value)

    def sees(self, text):
        self.page.get_by_text(text).first.wait_for()

    def confirm(self, opener, question, outcome, within=""):
        self.press(opener, within)
        self.press(question)
        assert self.page.inner_text("#outcome") == outcome
        self.press("Go on")

    def refresh(self):
        """Has the page update itself now, and waits until it has."""
        self.page.evaluate(
            "async () => { while (isFetching) await new Promise(requestAnimationFrame); await refresh() }"
        )


@pytest.fixture
def open_tab(browser):
    """A script's error, a breach of the content security policy, or a request to another host fails the test."""
    troubles = []
    with contextlib.ExitStack() as stack:

        def open_tab(app=None, access=OPERATOR, *, server=None, path=""):
            root = stack.enter_context(server or serve_wsgi(dashboard(app, authorize=lambda _: access))) + path
            page = stack.enter_context(browser.new_context()).new_page()
            page.set_default_timeout(PATIENCE * 1000)
            page.on("pageerror", lambda error: troubles.append(error))
            page.on("console", lambda message: "Content Security" in message.text and troubles.append(message.text))
            page.on("request", lambda request: request.url.startswith(root) or troubles.append(request.url))
            return Tab(page, root)

        yield open_tab
    assert troubles == []


def test_every_page_fits_a_phone(world, open_tab):
    world.deliver.delay("x" * 256, "y" * 900)
    tab = open_tab(world.app)
    tab.page.set_viewport_size({"width": 360, "height": 700})
    for path in [*pages_of(world), "/tenant?id=" + "x" * 256, "/confirm/clear?tenant=" + "x" * 256]:
        assert tab.go(path).status == 200
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_an_address_that_django_has_decoded_reaches_the_dashboard_whole(world):
    from django.core.handlers.asgi import ASGIRequest

    from celery_tenancy.django.urls import serve

    configure_django(world.app)
    scope = {"method": "GET", "path": "/tenant", "query_string": "id=é€".encode(), "server": ("127.0.0.1", 80)}
    answer = serve(ASGIRequest(scope, io.BytesIO()), "tenant", lambda _: OPERATOR, world.app)
    assert (answer.status_code, "é€" in answer.content.decode()) == (200, True)


@pytest.mark.parametrize("mount", MOUNTS)
def test_it_mounts_under_a_path(world, open_tab, mount):
    tab = open_tab(server=mount(world.app), path=PATH)
    assert tab.go("/").status == 403
    tab.page.context.add_cookies([{"name": "role", "value": "admin", "url": tab.root}])
    tab.go("/")
    assert tab.page.evaluate("getComputedStyle(document.body).margin") == "0px"
    tab.press("acme", "#busiest")
    tab.fill(weight="3")
    tab.press("Override")
    assert tab.page.url == f"{tab.root}/tenant?id=acme"
    tab.confirm("Clear waiting…", "Cancel 3 waiting tasks", "Cancelled 3 waiting tasks.")
    assert [(each.user, each.action) for each in world.tenancy.actions()] == [("ann", "clear"), ("ann", "override")]
    assert (world.tenancy.tenant("acme").weight, world.tenancy.tenant("acme").waiting) == (3, 0)


def test_steering_a_tenant_whose_id_is_hostile(world, open_tab):
    world.deliver.delay(HOSTILE, "x")
    tab, info = open_tab(world.app), lambda: world.tenancy.tenant(HOSTILE)
    tab.go("/tenants?q=onerror")
    tab.page.click("#tenants td a")
    tab.press("Pause")
    tab.press("Drain")
    assert (info().paused, info().draining) == (True, True)
    tab.press("Resume", ".heading")
    assert world.tenancy.pauses() == []
    tab.page.select_option("[name=tier]", "pro")
    tab.press("Set tier")
    assert info().tier == "pro"
    tab.press("Hand back to the resolver")
    tab.press("Ask the resolver again")
    assert (info().tier, world.tenancy.actions()[0].action) == ("free", "refresh_tier")
    tab.fill(rate_limit="fast", ttl="1h")
    tab.press("Override")
    tab.sees("'fast' is not a rate")
    tab.press("Go back")
    tab.fill(rate_limit="5/m", max_backlog="none", ttl="1h")
    tab.press("Override")
    assert info().describe_overrides() == "max_backlog=none for 60 min, rate_limit=5/m for 60 min"
    tab.press("Remove overrides")
    assert info().overrides == {}
    tab.confirm("Cancel all…", "Cancel 1 task", "Cancelled 1 task.")
    assert (info().waiting, world.tenancy.queue("celery").waiting) == (0, 6)


def test_repairing_tasks_and_failures(world, open_tab):
    failed = [world.deliver.delay("initech", "fail").id for _ in range(6)]
    for tenant in world.waiting:
        world.tenancy.pause(tenant)
    world.fleet.run(throw=False)
    tab, tenancy = open_tab(world.app), world.tenancy
    tab.go("/tasks?tenant=acme")
    for task_id in world.waiting["acme"][:2]:
        tab.page.get_by_label(f"Select {task_id}").check()
    tab.confirm("Cancel selected…", "Cancel 2 tasks", "Cancelled 2 tasks.")
    tab.press("deliver")
    tab.sees("waiting because tenant acme is paused")
    tab.confirm("Cancel…", "Cancel 1 task", "Cancelled 1 task.")
    assert tenancy.tasks("acme") == []

    tab.go(f"/task?id={failed[0]}")
    tab.confirm("Replay…", "Replay 1 failed task", "Replayed 1 failed task.")
    tab.go("/failures")
    tab.page.get_by_label(f"Select {failed[1]}").check()
    tab.confirm("Discard selected…", "Discard 1 failed task", "Discarded 1 failed task.")
    tab.fill(tenant="initech")
    tab.press("Filter")
    tab.confirm("Replay all that match…", "Replay 4 failed tasks", "Replayed 4 failed tasks.")
    tab.press("Clear the filters")
    tab.confirm("Discard…", "Discard 2 failed tasks", "Discarded 2 failed tasks.")
    assert (tenancy.failed(), tenancy.tenant("initech").waiting) == ([], 5)
    tab.go("/queues")
    tab.press("Resume", "#pauses tr:has-text('acme')")
    tab.press("Resume", "#pauses")
    assert tenancy.pauses() == []


def test_steering_limits_slots_and_queues(world, open_tab):
    tab, tenancy = open_tab(world.app), world.tenancy
    tab.go("/limits")
    tab.fill(value="7/m")
    tab.press("Change")
    assert tenancy.limits()[0].override == "7/m"
    tab.press("Restore")
    assert tenancy.limits()[0].override is None

    tab.go("/queues")
    tab.press("Pause")
    assert tenancy.queue("celery").paused
    tab.press("Resume", "#queues")
    tab.fill(keep="0")
    tab.confirm("Drop…", "Drop 2 records", "Dropped 2 records.")
    assert tenancy.status(world.failed["acme"]) is None
    tab.press("Release…")
    tab.press("Release 6 tasks")
    tab.sees("would adopt the tasks again")

    fail_a_slot(world)
    tab.go("/slots")
    tab.press("Retry all failed")
    tab.press("Pause")
    assert tenancy.slots()[0].paused
    tab.press("Resume")
    tab.confirm("Reset…", "Reset 1 slot processor", "Reset 1 slot processor.")
    done = [each.action for each in tenancy.actions(4)]
    assert done == ["reset_slots", "resume_slots", "pause_slots", "retry_slots"]


def test_each_kind_of_access_is_offered_what_it_may_do(world, open_tab):
    repairs = ["Clear waiting…", "Cancel all…"]
    for access, buttons in [
        (OPERATOR, ["Pause", "Drain", *repairs]),
        (replace(OPERATOR, write=False, arguments=False), []),
        (replace(CUSTOMER, write=False), []),
        (CUSTOMER, repairs),
    ]:
        tab = open_tab(world.app, access)
        tab.go("/tenant?id=acme")
        assert tab.page.locator(".heading :is(button, .button)").all_inner_texts() == buttons
        tab.press("Tasks", "header")
        text = tab.page.inner_text("main")
        assert ("acme-secret" in text, "globex" in text) == (access.arguments, access.tenant != "acme")
    tab.confirm("Cancel all…", "Cancel 3 tasks", "Cancelled 3 tasks.")
    assert world.tenancy.tenant("globex").waiting == 3


def test_an_update_keeps_typed_text_focus_scroll_and_selections(world, open_tab):
    tab = open_tab(world.app)
    page = tab.page
    page.set_viewport_size({"width": 660, "height": 400})
    tab.go("/tasks")
    page.keyboard.press("/")
    page.keyboard.type("half a wo")
    page.evaluate("scrollTo(0, 150); document.querySelector('.scroll').scrollLeft = 90")
    added = world.deliver.delay("acme", "x").id
    tab.sees(added)
    page.evaluate("scrollTo(0, 150)")
    world.tenancy.cancel(added)
    tab.refresh()
    assert added not in page.inner_text("main")
    kept = "[scrollY, document.querySelector('.scroll').scrollLeft, document.activeElement.value]"
    assert page.evaluate(kept) == [150, 90, "half a wo"]

    first, second, _ = world.waiting["acme"]
    page.get_by_label(f"Select {first}").check()
    world.tenancy.cancel(first)
    tab.refresh()
    page.get_by_label(f"Select {first}").uncheck()
    tab.refresh()
    assert first not in page.inner_text("main")
    page.get_by_text(second).select_text()
    world.tenancy.cancel(second)
    tab.refresh()
    assert page.evaluate("getSelection().toString()") == second

    tab.go("/failures")
    page.locator("summary").first.click()
    tab.refresh()
    assert page.locator("details[open]").count() == 1


def test_a_form_on_another_site_changes_nothing(world, open_tab):
    def other_site(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/html")])
        return [f'<form method="post" action="{tab.root}/do/pause?tenant=acme"><button>Win</button></form>'.encode()]

    tab = open_tab(world.app)
    with serve_wsgi(other_site) as address:
        page = tab.page.context.new_page()
        page.goto(address)
        page.click("button")
        page.get_by_text("did not come from the dashboard").wait_for()
    assert world.tenancy.pauses() == []


def test_empty_pages_say_what_to_do_and_an_outage_clears_itself(redis_server, open_tab):
    app = Celery(broker=redis_server.url, set_as_current=False)
    tab = open_tab(app)
    for path in ("/tenants", "/tenant?id=a", "/tasks", "/failures", "/queues", "/limits", "/slots", "/log", "/"):
        tab.go(path)
        assert tab.page.locator(".empty").count(), path
    late = open_tab(app)
    redis_server.crash()
    tab.sees("Redis is away.")
    assert tab.page.inner_text("h1") == "Overview"
    assert late.go("/log").status == 503
    redis_server.start()
    until(lambda: not tab.page.inner_text("#banner"), "the banner to clear", pause=0.2)
    late.sees("Nothing is logged")
    assert late.page.inner_text("#banner") == ""
