import threading
from dataclasses import replace

import pytest
from celery import Celery
from werkzeug.test import Client

from celery_tenancy import Tenancy
from celery_tenancy.model.pressure import shares_of
from celery_tenancy.store import pressure
from celery_tenancy.web import dashboard

from .conftest import CUSTOMER, OPERATOR, SAME_SITE, text_of


def test_pages_say_what_tenancy_says(world):
    world.tenancy.set_limit("vendor", "2/h")
    expected = {
        "/": ["Waiting 6", "Starts, last hour 2", "Failures, last hour 2", "acme free 3", "Beat does not drive"],
        "/?period=day": ["Starts, last day 2", "free 2 2"],
        "/tenants?q=GLO": ["globex free 1 3"],
        "/tenant?id=acme": ["100/h 1 of 100", "3 of 500", "vendor 2/h, shared 2 of 2", "ValueError deliver celery 1"],
        f"/task?id={world.waiting['acme'][0]}": ["waiting 60 min for limit vendor", "It can start at", " 01:00:00 UTC"],
        f"/task?id={world.failed['acme']}": ["Traceback", "text-of-fail-acme-secret"],
        "/failures": ["ValueError deliver celery 2"],
        "/limits": ["vendor all 50/h 2/h 2 of 2"],
        "/slots": ["0 of 60 slots done"],
        "/log": ["set limit limit vendor value 2/h"],
    }
    world.fleet.advance(10)
    for page, phrases in expected.items():
        text = text_of(world.client().get(page))
        assert [each for each in phrases if each not in text] == [], text


def test_bad_input_is_explained(world):
    for page, status, phrase in [
        ("/tasks?queue=celary", 404, "Did you mean 'celery'"),
        ("/tasks?after=x", 400, "after must be"),
        ("/tenants?q=a&after=x", 400, "after must be"),
        ("/failures?since=soon", 400, "since must be a time"),
        ("/tenant?id=" + "x" * 300, 400, "the limit is 256"),
        ("/confirm/clear", 400, "Name at least one"),
        ("/confirm/cancel", 400, "Select from 1"),
    ]:
        answer = world.client().get(page)
        assert (answer.status_code, phrase in text_of(answer)) == (status, True), page


@pytest.mark.parametrize("since", ["9999-12-31T23:59-12:00", "9999-12-31T23:59:59.999999", "10000-01-01"])
def test_a_time_at_the_end_of_the_calendar_is_refused(world, since):
    for page in ("/failures", "/confirm/replay-all", "/confirm/discard-all"):
        answer = world.client().get(page, query_string={"since": since})
        assert (answer.status_code, "since must be" in answer.text) == (400, True), page


@pytest.mark.parametrize("access", [OPERATOR, CUSTOMER], ids=["operator", "tenant"])
def test_no_value_in_an_address_breaks_a_page(world, access):
    """The values are raw bytes, as a server passes them on."""
    client = world.client(access)
    fields = {
        "/": "period done back",
        "/tenants": "q after",
        "/tenant": "id",
        "/tasks": "tenant queue task state q after",
        "/task": "id tenant failure",
        "/failures": "tenant queue task error since after",
        "/log": "tenant",
        "/confirm/clear": "task back",
        "/confirm/replay": "id",
        "/confirm/cancel": "id",
        "/confirm/replay-all": "error since",
        "/confirm/clean": "retention keep",
        "/confirm/reset-slots": "name",
    }
    for page, names in fields.items():
        for name in names.split():
            for value in ("\xff", "\xed\xa0\x80", "%00", "9" * 17, "1e999", "0001-01-01T00:00%2B23:00"):
                answer = client.get(page, environ_overrides={"QUERY_STRING": f"{name}={value}"})
                assert answer.status_code < 500, (page, name, value)
    assert client.get("/", environ_overrides={"PATH_INFO": "/\xff", "QUERY_STRING": "\xff"}).status_code == 404


def test_progress_arrives_while_an_action_runs_and_leaving_does_not_stop_it(world, monkeypatch):
    clear, gate, ended = Tenancy.clear, threading.Event(), threading.Event()

    def slow_clear(*args, progress=None, **options):
        if progress:
            progress(2)
            gate.wait(60)
        count = clear(*args, progress=progress, **options)
        if progress:
            ended.set()
        return count

    monkeypatch.setattr(Tenancy, "clear", slow_clear)
    answer = world.client().post("/do/clear?tenant=acme", headers=SAME_SITE)
    assert any(b"are done" in chunk for chunk in answer.iter_encoded())
    answer.close()
    assert world.tenancy.tenant("acme").waiting == 3
    gate.set()
    assert ended.wait(60)
    assert world.tenancy.tenant("acme").waiting == 0


def test_only_an_operator_is_told_where_the_missing_redis_is(redis_server):
    app = Celery(broker=redis_server.url, set_as_current=False)
    redis_server.crash()
    for access in (OPERATOR, CUSTOMER):
        answer = Client(dashboard(app, authorize=lambda _, access=access: access)).get("/tasks")
        assert (answer.status_code, "Redis is away" in answer.text) == (503, True)
        assert (str(redis_server.port) in answer.text) == (access is OPERATOR)


def test_a_search_for_tenants_is_literal_bounded_and_complete(world, monkeypatch):
    names = {f"Shop[*]{number}" for number in range(150)}
    for name in (*names, "shop*1"):
        world.deliver.delay(name, "x")
    monkeypatch.setattr(pressure, "MOST_SCANS", 2)
    monkeypatch.setattr(pressure, "TENANTS_A_SCAN", 10)
    assert world.tenancy.search_tenants("nobody").next
    found, after = [], None
    while after or not found:
        page = world.tenancy.search_tenants("sHOP[*]", limit=7, after=after)
        found, after = found + [each.id for each in page], page.next
        assert len(page) <= 7
    assert sorted(found) == sorted(names)
    for name in (*names, "shop*1"):
        world.tenancy.clear(name)


def test_the_longest_wait_need_not_be_the_busiest_tenants(world):
    world.fleet.advance(30)
    for _ in range(10):
        world.deliver.delay("flood", "x")
    assert [each.id for each in world.tenancy.longest_waiting(2)] == ["acme", "globex"]
    assert [each.tenant.id for each in world.tenancy.shares(1)] == ["flood"]


def test_what_a_tenant_leaves_of_its_fair_share_goes_to_the_others_by_weight(world):
    info = world.tenancy.tenant("acme")
    rows = [("light", 20, 0.3, 10), ("heavy", 5, 9, 30), ("flood", 1, 9, 60)]
    shares = shares_of([replace(info, id=name, weight=w, oldest_wait=age, usage=used) for name, w, age, used in rows])
    assert [each.share for each in shares] == pytest.approx([0.1, 0.3, 0.6])
    assert [each.fair_share for each in shares] == pytest.approx([0.1, 0.75, 0.15])
    limited = replace(shares[1].tenant, reason="rate-limit")
    shares = shares_of([shares[0].tenant, limited, shares[2].tenant])
    assert [each.fair_share for each in shares] == pytest.approx([0.1, 0.3, 0.6])


def test_a_form_that_is_too_large_does_not_break_the_page_that_refuses_it(world):
    for access, status in [(OPERATOR, 413), (CUSTOMER, 403), (replace(OPERATOR, write=False), 403)]:
        answer = world.client(access).post("/do/pause?back=queues", data={"tenant": "x" * 70_000}, headers=SAME_SITE)
        assert (answer.status_code, 'id="return" href="/queues"' in answer.text) == (status, True)
