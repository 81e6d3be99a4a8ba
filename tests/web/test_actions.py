"""Actions that go through to their end, and those on ids that tenants share."""

import html
import re
from dataclasses import replace

from werkzeug.test import Client

from celery_tenancy.model.references import reference
from celery_tenancy.web import dashboard
from tests.migration.dumps import OLD, restore

from .conftest import CUSTOMER, OPERATOR, SAME_SITE, text_of


def follow(client, page, label):
    """The page behind the link with this label."""
    return client.get(html.unescape(re.search(rf'href="([^"]*)">{label}<', page.text)[1]))


def go_ahead(client, question):
    target = html.unescape(re.search(r'method="post" action="([^"]*)"', question.text)[1])
    return text_of(client.post(target, headers=SAME_SITE))


def fail_with_acmes_id(world, tenant, note):
    world.deliver.apply_async((tenant, note), task_id=world.failed["acme"])
    world.fleet.run(throw=False)


def test_a_release_hands_one_queues_tasks_to_the_broker(make_fleet):
    fleet = make_fleet()
    client = Client(dashboard(fleet.app, authorize=lambda _: OPERATOR))
    fleet.work.delay(), fleet.work.apply_async(countdown=600), fleet.work.apply_async(queue="bulk")
    question = client.get("/confirm/release?queue=celery")
    assert "Release 2 tasks?" in text_of(question)
    assert "Released 2 tasks." in go_ahead(client, question)
    assert [fleet.redis.client.llen(queue) for queue in ("celery", "bulk")] == [2, 0]
    assert "Released 1 task." in go_ahead(client, client.get("/confirm/release"))
    assert (fleet.redis.client.llen("bulk"), fleet.tenancy.tasks()) == (1, [])
    assert [(each.user, each.details["count"]) for each in fleet.tenancy.actions()] == [("ann", "1"), ("ann", "2")]


def test_an_upgrade_is_finished_from_the_queues_page(make_fleet):
    fleet = make_fleet()
    client = Client(dashboard(fleet.app, authorize=lambda _: OPERATOR))
    restore(fleet.redis.client, "1")
    fleet.worker()
    fleet.wait("start", id="interrupted")
    assert "Finished 1 upgrade." in go_ahead(client, follow(client, client.get("/queues"), "Finish the upgrade…"))
    assert fleet.redis.client.keys(f"{OLD}*") == [f"{OLD}meta".encode()]
    assert "Finish the upgrade" not in client.get("/queues").text
    assert "Nothing to finish" in client.get("/confirm/finish-upgrade").text
    assert [(each.user, each.action) for each in fleet.tenancy.actions()] == [("ann", "finish_upgrade")]


def test_a_tenant_sees_and_replays_its_failure_whose_id_another_has_used_since(world):
    fail_with_acmes_id(world, "globex", "fail-later")
    client = world.client(CUSTOMER)
    page = client.get(f"/task?id={world.failed['acme']}")
    assert ("text-of-fail-acme" in page.text, "globex" in page.text, "fail-later" in page.text) == (True, False, False)
    assert "Replayed 1 failed task." in go_ahead(client, follow(client, page, "Replay…"))
    assert [each.tenant for each in world.tenancy.failed()] == ["globex", "globex"]
    theirs = reference(world.tenancy.failed()[0])
    assert "Nothing to replay" in client.get("/confirm/replay", query_string={"id": theirs}).text


def test_an_operator_reaches_the_failure_in_the_row_that_it_chose(world):
    fail_with_acmes_id(world, "globex", "fail-later")
    fail_with_acmes_id(world, "acme", "fail-last")
    client = world.client()
    listed = client.get("/failures").text
    links = [html.unescape(each) for each in re.findall(r'href="(/task\?[^"]*)"', listed)]
    for link, failure in zip(links, world.tenancy.failed(), strict=True):
        assert set(re.findall(r"text-of-[\w-]+", client.get(link).text)) == {failure.error_text}
    by_id = client.get(f"/task?id={world.failed['acme']}").text
    assert all(note in by_id for note in ("fail-later", "fail-last", "fail-acme-secret"))
    boxes = dict(zip(world.tenancy.failed(), re.findall(r'name="id" value="([^"]*)"', listed), strict=True))
    chosen = [box for failure, box in boxes.items() if failure.error_text == "text-of-fail-acme-secret"]
    assert "Discarded 1" in go_ahead(client, client.get("/confirm/discard", query_string={"id": chosen}))
    assert [each.error_text for each in world.tenancy.failed("acme")] == ["text-of-fail-last"]


def test_a_tasks_page_does_not_mix_two_tenants_tasks(world):
    world.deliver.apply_async(("globex", "still-waiting"), task_id=world.failed["acme"])
    client = world.client()
    (link,) = re.findall(r'href="(/task\?[^"]*)"', client.get("/failures?tenant=acme").text)
    page = client.get(html.unescape(link)).text
    assert ("fail-acme-secret" in page, "globex" in page, "Cancel…" in page) == (True, False, False)


def test_many_tasks_with_an_id_do_not_let_a_tenant_cancel_anothers(world):
    for tenant in ["acme"] * 300 + ["globex"]:
        world.deliver.apply_async((tenant, "x"), task_id="same")
    client = world.client(CUSTOMER)
    assert "Cancelled 300 tasks." in go_ahead(client, client.get("/confirm/cancel?id=same"))
    assert [each.tenant for each in world.tenancy.tasks_with_id("same")] == ["globex"]
    assert world.client(replace(CUSTOMER, tenant="globex")).get("/task?id=same").status_code == 200
