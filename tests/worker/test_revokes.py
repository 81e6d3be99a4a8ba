"""A revoke has the effects that it has on a plain task, wherever it comes from and whatever is down."""

import contextlib

import pytest
from celery import signals, states
from kombu.exceptions import OperationalError

from celery_tenancy import Tenancy
from celery_tenancy.store import removal
from tests.harness.fleet import Fleet
from tests.harness.processes import until
from tests.harness.proxy import LossyProxy
from tests.worker.faulty import FAULTY


@contextlib.contextmanager
def revoked_events(app):
    """Gives a function that returns the ``task-revoked`` events so far."""
    events = []
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"task-revoked": events.append})
        with receiver.consumer_context(wakeup=False) as (listening, _, _):

            def so_far():
                with contextlib.suppress(TimeoutError):
                    listening.drain_events(timeout=0.05)
                return events

            # On Redis, the first wait subscribes.
            so_far()
            yield so_far


def test_a_waiting_task_gets_its_event_its_signal_and_its_result(make_fleet):
    fleet = make_fleet(extend=FAULTY)
    callers, in_caller = [fleet.app, fleet.make_app(result_backend=None)], []
    ways = [
        lambda app, result, tenant: app.control.revoke(result.id),
        lambda app, result, tenant: Tenancy(app).cancel(result.id),
        lambda app, result, tenant: Tenancy(app).clear(tenant),
    ]
    results = {}

    def cancel_in_each_way():
        for app in callers:
            for way in ways:
                tenant = f"t{len(results)}"
                results[tenant] = fleet.work.apply_async([tenant], tenant=tenant, countdown=3600)
                way(app, results[tenant], tenant)

    def receiver(**_):
        in_caller.append(1)

    signals.task_revoked.connect(receiver)
    with revoked_events(fleet.app) as events:
        cancel_in_each_way()
        assert [result.state for result in results.values()][:3] == [states.REVOKED] * 3
        worker = fleet.worker("-E")
        fleet.wait_listening(worker)
        cancel_in_each_way()
        until(lambda: len(events()) >= len(results), "the events", timeout=20)
        assert sorted((each["tenant"], each["uuid"]) for each in events()) == sorted(
            (tenant, result.id) for tenant, result in results.items()
        )
    assert {result.state for result in results.values()} == {states.REVOKED}
    heard = fleet.history("revoked", pid=worker.pid)
    assert sorted((*event.args, event.id) for event in heard) == sorted((key, each.id) for key, each in results.items())
    assert not in_caller
    inspect = fleet.app.control.inspect([worker.hostname], timeout=30)
    assert results["t6"].id in inspect.revoked()[worker.hostname]


def test_a_chain_ends_though_the_caller_cannot_read_its_message(make_fleet):
    fleet = make_fleet(task_serializer="msgpack", accept_content=["msgpack", "json"])
    fleet.worker()
    last = (fleet.work.si().set(countdown=3600) | fleet.work.si()).delay()
    Tenancy(fleet.make_app(task_serializer="json", accept_content=["json"])).cancel(last.parent.id)
    until(lambda: last.state == states.REVOKED, "the end of the chain", timeout=20)


def test_an_ending_that_cannot_be_unpacked_holds_up_no_other(make_fleet, monkeypatch):
    fleet, take_endings = make_fleet(), removal.take_endings
    results = [fleet.work.apply_async(tenant="acme") for _ in range(3)]

    def damaged(*args, **options):
        endings, later = take_endings(*args, **options)
        return [each._replace(message=b"\xc1") if each.id == results[1].id else each for each in endings], later

    monkeypatch.setattr(removal, "take_endings", damaged)
    assert fleet.tenancy.clear("acme") == 3
    assert [result.state for result in results] == [states.REVOKED] * 3
    fleet.assert_tidy()


def test_revokes_hold_while_only_the_store_is_away(make_fleet, cleanup, redis_server):
    proxy = cleanup(LossyProxy(redis_server))
    fleet = make_fleet(tenancy_redis_url=proxy.url)
    proxy.refuse()
    with pytest.raises(OperationalError):
        fleet.app.control.revoke("with no worker to hear it")
    proxy.admit()
    fleet.worker(size=1)
    running = fleet.listens.delay()
    fleet.wait("start")
    plain, ours = fleet.plain.delay("plain"), fleet.work.delay("ours")
    proxy.refuse()
    fleet.app.control.revoke([plain.id, ours.id])
    running.revoke()
    assert fleet.wait("fired", timeout=20)[0].reason == "revoked"
    until(lambda: plain.state == states.REVOKED, "the plain task to be dropped")
    proxy.admit()
    until(lambda: (running.state, ours.state) == (states.REVOKED,) * 2, "our tasks to be revoked")
    assert fleet.labels() == ["wait"]


def test_a_revoke_in_statedb_outlasts_the_move_to_this_package(make_fleet):
    fleet = make_fleet()
    before = Fleet(fleet.folder, "tests.plain_project", broker_url=fleet.redis.url)
    statedb = f"--statedb={fleet.folder / 'state'}"
    with before:
        old = before.worker(statedb)
        result = before.add.apply_async([1], countdown=3600)
        until(lambda: any((before.app.control.inspect(timeout=5, limit=1).scheduled() or {}).values()))
        before.app.control.revoke(result.id)
        old.wait_for_log("flagged as revoked")
        old.stop()
    fleet.worker(statedb)
    fleet.wait_status(result, "CANCELLED")
    until(lambda: fleet.app.AsyncResult(result.id).state == states.REVOKED)
