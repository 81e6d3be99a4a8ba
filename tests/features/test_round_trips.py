"""An operator may be far from Redis, so work on many tasks must not take a round trip for each."""

import pytest
from celery import chain
from redis.connection import AbstractConnection
from werkzeug.test import Client

from celery_tenancy.model.outcomes import Failed
from celery_tenancy.model.references import reference
from celery_tenancy.web import dashboard
from tests.harness.simulation import ScriptWorker
from tests.web.conftest import OPERATOR, SAME_SITE, text_of


@pytest.fixture
def trips(monkeypatch):
    """Calls a function, and returns its answer and how many requests it sent."""
    send, sent = AbstractConnection.send_packed_command, []
    monkeypatch.setattr(
        AbstractConnection, "send_packed_command", lambda *args, **more: sent.append(1) or send(*args, **more)
    )

    def count(call):
        sent.clear()
        return call(), len(sent)

    return count


def test_a_clear_stores_its_results_by_the_page_and_as_celery_would(make_fleet, trips):
    fleet = make_fleet(result_extended=True)
    backend = fleet.app.backend
    plain = [fleet.work.apply_async([number], tenant="acme").id for number in range(150)]
    linked = chain(fleet.add.s(1).set(tenant="acme"), fleet.add.s(2))()
    backend.mark_as_done(plain[0], "earlier")
    with backend.client.pubsub() as listener:
        listener.subscribe(backend.get_key_for_task(plain[1]))
        listener.get_message(timeout=10)
        count, sent = trips(lambda: fleet.tenancy.clear("acme"))
        assert b"REVOKED" in listener.get_message(timeout=10)["data"]
    assert (count, sent < 60) == (151, True), sent
    stored = [backend.get_task_meta(each, cache=False) for each in (*plain, linked.parent.id, linked.id)]
    assert [each["status"] for each in stored] == ["SUCCESS"] + ["REVOKED"] * 151
    assert [each["args"] for each in stored[1:150]] == [[number] for number in range(1, 150)]
    assert backend.client.ttl(backend.get_key_for_task(plain[1])) > 0


@pytest.mark.parametrize("action", ["cancel", "replay", "discard"])
def test_the_dashboard_acts_on_selected_tasks_together(make_fleet, trips, action):
    fleet = make_fleet()
    ids = [fleet.work.apply_async(tenant="acme").id for _ in range(60)]
    if action != "cancel":
        worker = ScriptWorker(fleet.app)
        worker.claim(0, [worker.settlement(claim, Failed()) for claim in worker.claim(60)])
        worker.renew(lease=0)
        ids[:30] = [reference(fleet.tenancy.failure(each)) for each in ids[:30]]
    client = Client(dashboard(fleet.app, authorize=lambda _: OPERATOR))
    query = {"id": [*ids[1:], "unknown"]}
    page, sent = trips(lambda: text_of(client.post(f"/do/{action}", query_string=query, headers=SAME_SITE)))
    assert ("ed 59 " in page, sent < 70) == (True, True), (page, sent)
    assert len(fleet.tenancy.tasks() if action == "cancel" else fleet.tenancy.failed()) == 1
    logged = fleet.tenancy.actions(100)
    assert ({(each.action, each.tenant) for each in logged}, len(logged)) == ({(action, "acme")}, 59)


def test_usage_reads_its_days_together(shop, trips):
    ping, fleet = shop.task(name="ping")(lambda account: None), shop.open()
    for _ in range(20):
        ping.delay("acme")
        fleet.run(duration="1d")
    for tenant in (None, "acme"):
        rows, sent = trips(lambda tenant=tenant: fleet.tenancy.usage(tenant))
        assert (len(rows), sent < 8) == (20, True), sent
    findings, sent = trips(fleet.tenancy.doctor)
    (usage,) = [each for each in findings if each.problem.startswith("Usage has 20 rows")]
    assert (usage.remedy, sent < 35) == ("", True), sent


def test_a_day_of_usage_that_takes_several_reads_comes_whole(shop, monkeypatch):
    monkeypatch.setattr("celery_tenancy.store.history.ROWS_A_READ", 10, raising=False)
    ping, fleet = shop.task(name="ping")(lambda account: None), shop.open()
    for number in range(30):
        # Redis returns a hash of short fields whole.
        ping.delay(f"{number:080}")
    fleet.run()
    assert [int(row.tenant) for row in fleet.tenancy.usage()] == list(range(30))
