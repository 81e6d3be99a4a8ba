"""Keys where the test kit does not reach: real workers, their deaths, and a result backend that pushes."""

import pickle
import threading

import pytest
from billiard.exceptions import TimeLimitExceeded, WorkerLostError
from celery import group
from celery.exceptions import TaskRevokedError
from kombu import Connection

from celery_tenancy import Ordered, TenantTask, Unique
from tests.harness.processes import PATIENCE, until


def keyed_tasks(project):
    script = project.app.tasks["scripted"].run.__func__
    options = {"base": TenantTask, "bind": True, "max_deliveries": 2}
    project.task(name="unique", unique=Unique(by="label", until="end"), **options)(script)
    project.task(name="ordered", ordered=Ordered(), **options)(script)
    project.task(name="holding", ordered=Ordered(on_failure="hold"), **options)(script)


@pytest.fixture
def fleet(make_fleet):
    return make_fleet(extend=f"{__name__}:keyed_tasks")


def test_a_violent_end_frees_the_key(fleet):
    fleet.worker(pool="prefork", size=2)
    for steps, options, error in [
        ([["gate", "never"]], {"time_limit": 0.3}, TimeLimitExceeded),
        (["die", "die"], {}, WorkerLostError),
        ([["gate", "never"]], {}, TaskRevokedError),
    ]:
        for task in (fleet.unique, fleet.ordered):
            first = task.apply_async(steps, {"label": "key"}, **options)
            behind = task.delay(label="key") if task is fleet.ordered else None
            fleet.wait("start", id=first.id)
            if error is TaskRevokedError:
                first.revoke(terminate=True, signal="KILL")
            until(lambda first=first: fleet.status(first).state in ("FAILED", "CANCELLED"), "its end")
            assert type(first.get(PATIENCE, propagate=False)).__name__ == error.__name__
            second = behind or task.delay(label="key")
            assert (second.duplicate, second.get(PATIENCE)) == (False, "key")
            fleet.wait_status(second, "COMPLETED")
            assert [each.id for each in fleet.history("start")][-2:] == [first.id, second.id]

    lost, held = fleet.holding.delay("die", "die"), fleet.holding.delay(label="held")
    fleet.wait_status(lost, "FAILED")
    assert fleet.status(held).reason == "ordered"
    fleet.tenancy.discard(lost.id)
    assert held.get(PATIENCE) == "held"


def test_every_holder_of_a_survivors_result_hears_of_its_end(fleet):
    fleet.worker()

    def send(label):
        return fleet.unique.s(["gate", label], label=label)

    def get_before_it_ends(result, label):
        # Only a waiter that is already waiting depends on being told.
        return result.get(timeout=PATIENCE / 6, on_interval=lambda: threading.Timer(0.1, fleet.open, [label]).start())

    first, again = group(send("a"))(), group(send("a"), send("a"))()
    assert get_before_it_ends(again, "a") == ["a", "a"]
    assert first.get(PATIENCE) == ["a"]

    members = group(send("b"))()
    assert send("b").delay().duplicate
    assert get_before_it_ends(members, "b") == ["b"]

    original, duplicates = send("c").delay(), group(send("c"))()
    assert get_before_it_ends(original, "c") == "c"
    assert [meta["result"] for _, meta in duplicates.iter_native(PATIENCE)] == ["c"]
    assert pickle.loads(pickle.dumps(duplicates[0])).get(PATIENCE) == "c"


def test_a_duplicates_callback_is_called_as_any_results_is(fleet):
    fleet.worker(size=1)
    heard, send = [], fleet.unique.s(["gate", "open"], label="key")
    original = send.delay()
    send.delay().then(lambda result: heard.append(result.result))
    group(send, send)().then(lambda _: heard.append("group"))
    late = send.delay()
    # Celery stops listening for an id when a holder is collected.
    del original
    last = fleet.work.delay("last")
    fleet.open("open")
    # Without gevent, Celery calls back only while some result is waited for.
    assert last.get(PATIENCE) == "last"
    until(lambda: fleet.app.backend.result_consumer.drain_events(0.01) or len(heard) == 2, "the callbacks")
    late.then(lambda result: heard.append("late"))
    assert sorted(heard) == ["group", "key", "late"]


def test_a_duplicate_from_a_sender_without_the_package_is_revoked(fleet):
    fleet.worker()
    first = fleet.unique.delay(["gate", "open"], label="key")
    message = fleet.app.amqp.as_task_v2("foreign", "unique", kwargs={"label": "key"})
    with Connection(fleet.redis.url) as connection:
        connection.Producer().publish(message.body, routing_key="celery", headers=message.headers)
    until(lambda: fleet.app.AsyncResult("foreign").state == "REVOKED", "the duplicate's end")
    fleet.open("open")
    assert first.get(PATIENCE) == "key"
    assert fleet.labels() == ["key"]
