from dataclasses import replace

import pytest
from werkzeug.test import Client

from celery_tenancy import ConfigurationError, RateLimit
from celery_tenancy.model.text import shorten
from celery_tenancy.web import Access, dashboard
from celery_tenancy.web.operations import JOBS, SWITCHES
from tests.features.conftest import make_shop, shop  # noqa: F401

from .conftest import CUSTOMER, HOSTILE, OPERATOR, SAME_SITE, fail_a_slot, pages_of, text_of


def state_of(world, tenant):
    tenancy = world.tenancy
    return tenancy.tenant(tenant), tenancy.tasks(tenant), tenancy.failed(tenant), tenancy.pauses(), tenancy.limits()


@pytest.mark.parametrize(
    "wrong", [{"tenant": None}, {"tenant": ""}, {"tenant": True}, {"write": "false"}, {"arguments": 1}, {"user": ""}]
)
def test_an_access_that_is_unclear_is_an_error(wrong):
    with pytest.raises((ConfigurationError, ValueError), match="Access"):
        Access(**{"user": "ann", "tenant": "acme", **wrong})


def test_it_is_closed_unless_authorize_gives_an_access(world):
    def broken(request):
        return Access(user="ann", tenant=None)

    for authorize, status in [(None, 403), (lambda _: None, 403), (lambda _: True, 500), (broken, 500)]:
        client = Client(dashboard(world.app, authorize=authorize))
        answers = [client.get(page) for page in pages_of(world)]
        answers.append(client.post("/do/clear?tenant=acme", headers=SAME_SITE))
        assert {each.status_code for each in answers} == {status}
        assert not any("acme" in each.text for each in answers)
    assert world.tenancy.tenant("acme").waiting == 3


def test_a_reader_is_offered_and_allowed_no_action(world):
    client = world.client(replace(OPERATOR, write=False))
    for page in pages_of(world):
        answer = client.get(page)
        assert answer.status_code == 200
        assert 'method="post"' not in answer.text and "…</" not in answer.text
    for name in (*SWITCHES, *JOBS):
        assert client.post(f"/do/{name}?tenant=acme", headers=SAME_SITE).status_code == 403
    assert world.tenancy.actions() == []


def test_a_write_must_come_from_the_dashboards_own_pages(world):
    client = world.client()
    assert client.get("/do/pause?tenant=acme", headers=SAME_SITE).status_code == 405
    for headers in (
        {},
        {"Origin": "null"},
        {"Origin": "http://localhost.example"},
        {"Origin": "http://localhost:81"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://localhost"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert client.post("/do/pause?tenant=acme", headers=headers).status_code == 403
    assert not world.tenancy.tenant("acme").paused
    assert client.post("/do/pause?tenant=acme", headers={"Origin": "http://localhost"}).status_code == 303
    assert world.tenancy.tenant("acme").paused


def test_a_tenant_sees_nothing_of_another(world):
    world.deliver.apply_async(("globex", "x"), queue="globex-only")
    client, theirs = world.client(CUSTOMER), [world.failed["globex"], *world.waiting["globex"]]
    for page in [*pages_of(world), *pages_of(world, "globex"), "/tasks?tenant=globex", "/failures?tenant=globex"]:
        body = client.get(page, follow_redirects=True).text
        assert not any(each in body for each in ("globex", "shared", *theirs)), page
    for page in ("/tenants", "/queues", "/limits", "/slots", "/log"):
        assert client.get(page).status_code == 403
    assert "acme-secret-1" in client.get("/tasks").text
    assert "ValueError deliver celery 1 " in text_of(client.get("/failures"))
    assert "Cancel 3 waiting tasks?" in client.get("/confirm/clear?queue=celery").text
    # What exists for another tenant looks just like what does not exist.
    assert client.get(f"/task?id={theirs[1]}").text == client.get("/task?id=unknown").text
    assert "This task has that id" not in client.get(f"/tasks?q={theirs[1]}").text
    assert text_of(client.get("/tasks?queue=globex-only")) == text_of(client.get("/tasks?queue=globex-onl"))


def test_a_tenant_changes_only_its_own_tasks(world):
    world.deliver.apply_async(("acme", "same id"), task_id=world.waiting["globex"][0])
    client, before = world.client(CUSTOMER), state_of(world, "globex")
    for name in (*SWITCHES, "clean", "release", "reset-slots", "finish-upgrade"):
        form = {"tenant": "acme", "tier": "pro", "weight": 9, "limit": "vendor", "value": "9/s", "name": "digest"}
        assert client.post(f"/do/{name}", data=form, headers=SAME_SITE).status_code == 403
    # A cancel by id comes first, while both tenants have a task with the one id.
    for name in sorted(JOBS):
        ids = [world.failed["globex"], *world.waiting["globex"]]
        for form in ({"tenant": "globex"}, {"id": ids}, {"queue": "celery", "tenant": ["", "globex"]}):
            client.post(f"/do/{name}", data=form, headers=SAME_SITE).get_data()
    assert state_of(world, "globex") == before
    assert state_of(world, "acme")[1:3] == ([], [])
    assert {(each.user, each.tenant) for each in world.tenancy.actions()} == {("bob", "acme")}


@pytest.mark.parametrize("access", [OPERATOR, CUSTOMER], ids=["operator", "tenant"])
def test_arguments_and_error_texts_are_hidden_unless_allowed(world, access):
    hidden, shown = world.client(replace(access, arguments=False)), world.client(access)
    for page in pages_of(world):
        assert "-secret" not in hidden.get(page).text, page
    assert "text-of-fail-acme-secret" in shown.get("/failures").text
    first = world.waiting["acme"][0]
    assert first in shown.get("/tasks?q=secret-0").text
    assert first not in hidden.get("/tasks?q=secret-0").text
    assert first in hidden.get(f"/tasks?q={first[:13]}").text


def test_a_limits_group_is_hidden_with_the_arguments(shop):  # noqa: F811
    ask = shop.task(name="ask", limits=[RateLimit("1/h", name="vendor", by="key")])(lambda account, key: None)
    fleet, key = shop.open(), "zqzq-the-key-of-a-customer"
    fleet.tenancy.set_limit("vendor", "1/d", group=key)
    held = [ask.delay("acme", key) for _ in range(2)][1]
    fleet.run()
    start, digest = shorten(key).split("…")
    for page in ("/limits", "/log", "/tenant?id=acme", "/tasks", f"/task?id={held.id}"):
        for arguments in (True, False):
            site = dashboard(shop.app, authorize=lambda _, shows=arguments: replace(OPERATOR, arguments=shows))
            text = Client(site).get(page).text
            assert (f"{start}…" in text, f"…{digest}" in text) == (arguments, arguments), page
            # Nor may it pass for a limit that has no group.
            assert "shared" not in text and text.count("<td>all</td>") <= 1, page


def test_paging_does_not_tell_whether_hidden_arguments_match(world):
    for _ in range(10):
        world.deliver.delay("acme", "needle")
    assert world.tenancy.tasks("acme", contains="needle", limit=1, search_arguments=False).next is None


def test_a_slots_error_is_hidden_too(world):
    fail_a_slot(world)
    for page in ("/", "/slots"):
        assert "slot-secret" in world.client().get(page).text
        assert "slot-secret" not in world.client(replace(OPERATOR, arguments=False)).get(page).text


def test_users_text_stays_text(world):
    failed = world.deliver.delay(HOSTILE, f"fail{HOSTILE}")
    world.fleet.run(throw=False)
    world.deliver.apply_async((HOSTILE, HOSTILE), task_id=HOSTILE)
    world.tenancy.pause(HOSTILE)
    client = world.client(replace(OPERATOR, user=HOSTILE))
    queries = dict.fromkeys(["/", "/tasks", "/failures", "/queues", "/log"], ())
    queries |= {"/tenant": {"id": HOSTILE}, "/tenants": {"q": HOSTILE}, "/confirm/clear": {"tenant": HOSTILE}}
    for page, query in [*queries.items(), ("/task", {"id": HOSTILE}), ("/task", {"id": failed.id})]:
        answer = client.get(page, query_string=dict(query))
        assert answer.status_code == 200
        assert "&lt;img src=x" in answer.text.partition("<main")[2], page
        assert "<img src=x" not in answer.text and "\u202e" not in answer.text
        assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
        assert answer.headers["Cache-Control"] == "no-store"


def test_an_action_never_leads_out_of_the_dashboard(world):
    for back in ("//example.com", "https://example.com", "/\\example.com", "../../admin"):
        answer = world.client().post("/do/pause", query_string={"tenant": "acme", "back": back}, headers=SAME_SITE)
        assert answer.location == "/?done=pause"
