"""A send that follows an earlier one must be the send that Celery would have made."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import signals
from celery.app.routes import Router

from celery_tenancy import BacklogFull, tenant_context
from celery_tenancy.app.extension import extension_of
from tests.harness.processes import PATIENCE


@pytest.fixture
def made(monkeypatch):
    """Takes a fleet, and returns the list of the messages that it then makes, less their ids."""

    def watch(fleet):
        backlog, messages = extension_of(fleet.app).backlog, []
        prepare = backlog.prepare

        def noting(task, tenant, queue, routable, body, options):
            text = repr(
                (
                    tenant,
                    queue,
                    routable,
                    body,
                    sorted({**options, "headers": sorted(options["headers"].items())}.items()),
                )
            )
            messages.append(text.replace(options["headers"]["id"], "<id>"))
            return prepare(task, tenant, queue, routable, body, options)

        monkeypatch.setattr(backlog, "prepare", noting)
        return messages

    return watch


def under(tenant, call):
    with tenant_context(tenant):
        return call()


def on_a_thread(call):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


CALLS = [
    lambda fleet: fleet.work.delay(),
    lambda fleet: fleet.work.delay("it's", seconds=[1.5, {"a": None}]),
    lambda fleet: fleet.work.delay(label="plain", seconds=2),
    lambda fleet: under("acme", lambda: fleet.work.delay(1)),
    lambda fleet: under("beta", lambda: fleet.work.delay(1)),
    lambda fleet: fleet.work.delay("no tenant again"),
    lambda fleet: fleet.work.apply_async(tenant=7),
    lambda fleet: fleet.work.apply_async(priority=3, queue="other", time_limit=9, ignore_result=True, shadow="alias"),
    lambda fleet: fleet.work.apply_async(headers={"mine": 1}),
    lambda fleet: fleet.work.apply_async(argsrepr="hidden", serializer="pickle", compression="gzip"),
    lambda fleet: fleet.work.apply_async(link=fleet.other.s()),
    lambda fleet: fleet.app.send_task("work", ["by name"]),
    lambda fleet: fleet.keyed.delay("acme"),
    lambda fleet: fleet.keyed.delay(account="beta"),
]


@pytest.mark.parametrize("config", [{}, {"task_routes": {"w*": {"queue": "routed"}}}, {"tenancy_backlog": "broker"}])
def test_it_makes_the_same_message(make_fleet, made, config):
    fleet = make_fleet(**config)
    messages = made(fleet)
    for call in CALLS:
        fleet.work._tenancy.precedent = fleet.keyed._tenancy.precedent = None
        call(fleet)
    for call in CALLS:
        call(fleet)
        call(fleet)
    assert messages[len(CALLS) :: 2] == messages[len(CALLS) + 1 :: 2] == messages[: len(CALLS)]


def test_only_the_first_is_routed(make_fleet, monkeypatch):
    fleet, routed, route = make_fleet(task_routes={"work": "routed"}), [], Router.route
    monkeypatch.setattr(Router, "route", lambda *args: routed.append(args) or route(*args))
    results = [fleet.work.delay(number) for number in range(3)]
    assert len(routed) == 1
    fleet.worker("-Q", "routed")
    assert [result.get(PATIENCE) for result in results] == [0, 1, 2]


def test_each_thread_has_its_own_reply_address(make_fleet, made):
    fleet = make_fleet()
    messages = made(fleet)
    fleet.work.delay()
    address = on_a_thread(lambda: fleet.work.delay() and fleet.app.thread_oid)
    assert address in messages[1]
    assert address not in messages[0]


def test_what_changes_in_between_is_heeded(make_fleet):
    fleet, heard = make_fleet(), []
    fleet.work.delay()
    fleet.app.conf.update(task_routes=[lambda name, args, *_, **__: {"queue": args[0]}])
    assert [fleet.status(fleet.work.delay(name)).queue for name in ("one", "two")] == ["one", "two"]
    fleet.app.conf.update(task_routes=None)
    fleet.work.delay()

    def receiver(headers, **_):
        heard.append(headers["id"])

    signals.after_task_publish.connect(receiver)
    try:
        assert [fleet.work.delay().id] == heard
    finally:
        signals.after_task_publish.disconnect(receiver)


def test_it_is_checked_and_guarded(make_fleet):
    fleet = make_fleet(tenancy_tiers={"free": {"max_backlog": 3}})
    for _ in range(3):
        fleet.keyed.delay("acme")
    with pytest.raises(BacklogFull):
        fleet.keyed.delay("acme")
    fleet.app.send_task("work")
    with pytest.raises(TypeError, match="must be a list or tuple"):
        fleet.app.send_task("work", "text")
    assert fleet.tenancy.tenant("acme").waiting == 3


def test_hooks_on_the_apps_amqp_see_every_send(make_fleet, monkeypatch):
    fleet, seen = make_fleet(), []
    amqp = fleet.app.amqp
    for name in ("create_task_message", "send_task_message"):
        fleet.work.delay()
        with monkeypatch.context() as patch:
            original = getattr(amqp, name)
            patch.setattr(amqp, name, lambda *args, call=original, **more: seen.append(more) or call(*args, **more))
            for _ in range(3):
                fleet.work.delay()
    assert sum("ignore_result" in more or "queue" in more for more in seen) == 6


def test_a_routes_headers_do_not_depend_on_the_send_before(make_fleet):
    fleet = make_fleet(task_routes={"describe": {"queue": "celery", "headers": {"team": "x"}}})
    fleet.describe.apply_async(tenant="acme")
    result = fleet.describe.delay()
    fleet.worker()
    assert result.get(PATIENCE)["headers"] == {"team": "x"}
