import signal
from datetime import datetime, timezone
from functools import partial

import pytest
from celery import signals
from kombu import Connection

from tests.harness.processes import PATIENCE, until


@pytest.mark.patch("controller.signal_consumer_close")
def test_a_worker_that_is_told_to_stop_by_remote_control_signals_its_tasks(make_fleet):
    fleet = make_fleet()
    worker = fleet.worker(pool="prefork", size=1)
    result = fleet.listens.delay()
    fleet.wait("start")
    fleet.app.control.shutdown()
    assert fleet.wait("fired")[0].reason == "shutdown"
    worker.popen.wait(PATIENCE)
    assert fleet.status(result).state == "PENDING"


@pytest.mark.patch("consumer.add_task_queue", "consumer.cancel_task_queue")
def test_a_worker_follows_the_queues_that_it_is_given_and_relieved_of(make_fleet):
    fleet = make_fleet()
    fleet.wait_listening(worker := fleet.worker())
    asked = {"destination": [worker.hostname], "reply": True, "timeout": PATIENCE}
    assert fleet.app.control.add_consumer("added", **asked)
    fleet.work.apply_async(queue="added").get(PATIENCE)
    assert fleet.app.control.cancel_consumer("celery", **asked)
    left, taken = fleet.work.delay("left"), fleet.work.apply_async(["taken"], queue="added")
    assert taken.get(PATIENCE) == "taken"
    assert fleet.labels() == [None, "taken"]
    fleet.wait_status(left, "PENDING", "no-worker")


@pytest.mark.patch("pool.flush")
def test_a_task_that_a_child_has_not_yet_taken_outlasts_a_reconnection(make_fleet):
    fleet = make_fleet()
    worker = fleet.worker(pool="prefork", size=1)
    fleet.wait_status(fleet.work.delay("warm"), "COMPLETED")
    for child in worker.children():
        child.send_signal(signal.SIGSTOP)
    result = fleet.work.delay("handed over")
    worker.wait_for_log(f"{result.id}] received")
    assert fleet.app.control.ping([worker.hostname], timeout=PATIENCE)
    fleet.redis.client.client_kill_filter(_type="normal")
    until(lambda: worker.log().count("Connected to") > 1, "the reconnection")
    worker.signal(signal.SIGCONT, family=True)
    fleet.wait_status(result, "COMPLETED")
    assert fleet.labels() == ["warm", "handed over"]


def note_the_exit_handler(project):
    def note(sender, **_):
        project.note("handler", wraps=hasattr(sender.pool._pool._event_process_exit, "__wrapped__"))

    signals.worker_ready.connect(note, weak=False)


@pytest.mark.patch("pool._pool._event_process_exit")
def test_a_prefork_pool_has_the_handler_that_waits_for_a_childs_exit(make_fleet):
    """The race that it closes cannot be brought about at will. ``tests/compat`` tests the handler itself."""
    fleet = make_fleet()
    fleet.worker(pool="prefork", size=1, extend=f"{__name__}:note_the_exit_handler")
    assert fleet.wait("handler")[0].wraps


@pytest.mark.patch("task_consumer.channel.qos.can_consume")
def test_with_no_prefetch_an_ordinary_task_gets_in_line_while_ours_fill_the_pool(make_fleet):
    fleet = make_fleet(worker_disable_prefetch=True)
    worker = fleet.worker(pool="prefork", size=1)
    fleet.work.delay(gate="never")
    fleet.wait("start")
    # The transport may be waiting for a message since before the pool filled. An expired one ends that wait.
    fleet.plain.apply_async(expires=datetime(2000, 1, 1, tzinfo=timezone.utc))
    worker.wait_for_log("Discarding revoked task")
    worker.wait_for_log(f"{fleet.plain.delay().id}] received")


def note_waits(project):
    drain = Connection.drain_events

    def noting(connection, **options):
        project.note("wait", seconds=options.get("timeout"))
        return drain(connection, **options)

    Connection.drain_events = noting


@pytest.mark.patch("connection.drain_events")
def test_a_worker_with_no_event_loop_never_waits_long_on_the_broker(make_fleet):
    fleet = make_fleet(worker_enable_remote_control=False)
    fleet.worker(pool="gevent", extend=f"{__name__}:note_waits")
    assert {event.seconds for event in fleet.wait("wait", 2)} == {0.01}


def count_registrations(project):
    def counted(pool, original, pipe, *args):
        if pipe in pool._fileno_to_outq or pipe in pool._fileno_to_inq:
            project.note("registration")
        return original(pipe, *args)

    def wrap(sender, **_):
        poller = sender.hub.poller
        for name in ("register", "unregister"):
            setattr(poller, name, partial(counted, sender.pool._pool, getattr(poller, name)))

    signals.worker_ready.connect(wrap, weak=False)


@pytest.mark.patch("pool._pool._create_write_handlers", "pool._pool._result_handler._recv_message")
def test_a_task_does_not_register_the_childrens_pipes_again(make_fleet):
    fleet = make_fleet(extend=f"{__name__}:count_registrations")
    fleet.worker(pool="prefork", size=2)
    fleet.wait_status(fleet.work.delay(), "COMPLETED")
    before = len(fleet.history("registration"))
    for _ in range(10):
        fleet.wait_status(fleet.work.delay(), "COMPLETED")
    # Celery unregisters a pipe once after each write.
    assert len(fleet.history("registration")) - before < 20


def test_a_message_and_a_result_that_overflow_a_pipe_arrive_whole(make_fleet):
    fleet = make_fleet()
    fleet.worker(pool="prefork", size=1)
    values = ["x" * size for size in (3000, 4000, 300_000, 1)]
    failing = fleet.add.delay("x" * 300_000)
    assert [fleet.echo.delay(value).get(PATIENCE) for value in values] == values
    fleet.wait_status(failing, "FAILED")
