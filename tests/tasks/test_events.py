import contextlib

from tests.harness.processes import until


def test_task_events_carry_the_tenant(any_fleet):
    fleet, events = any_fleet(task_send_sent_event=True), []

    def seen(result):
        return {(each["type"], each.get("tenant", "?")) for each in events if each.get("uuid") == result.id}

    def listen_until(condition):
        def heard():
            with contextlib.suppress(TimeoutError):
                listening.drain_events(timeout=0.1)
            return condition()

        until(heard, "the events")

    # Celery can drop an event that a pool thread adds while the loop flushes others.
    fleet.worker("-E", "--heartbeat-interval", 1, pool="prefork", size=2)
    with fleet.app.connection_for_read() as connection:
        receiver = fleet.app.events.Receiver(connection, handlers={"*": events.append})
        with receiver.consumer_context(wakeup=False) as (listening, _, _):
            listen_until(lambda: events)
            failing, without = fleet.scripted.apply_async(["retry", "fail"], tenant="acme"), fleet.work.delay()
            expiring = fleet.work.apply_async(tenant="beta", countdown=1, expires=0.5)
            listen_until(lambda: len(seen(failing)) >= 5 and len(seen(without)) >= 4 and len(seen(expiring)) >= 2)
    assert seen(failing) == {(f"task-{kind}", "acme") for kind in ("sent", "received", "started", "retried", "failed")}
    assert seen(without) == {(f"task-{kind}", None) for kind in ("sent", "received", "started", "succeeded")}
    assert seen(expiring) == {("task-sent", "beta"), ("task-revoked", "beta")}
