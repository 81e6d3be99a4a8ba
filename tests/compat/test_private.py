"""Pins the private parts of Celery and its libraries that ``compat/`` touches."""

import inspect
import re
from types import SimpleNamespace

import amqp
import kombu
import pytest
import redis
from celery import Celery, chain, signature
from celery.app.amqp import AMQP, Queues
from celery.backends.base import Backend
from celery.concurrency import asynpool, gevent, thread
from celery.utils.functional import regen
from celery.worker.consumer.tasks import Tasks
from celery.worker.request import Request
from kombu.transport import virtual
from kombu.transport.redis import Channel as RedisChannel
from kombu.transport.redis import QoS as RedisQoS
from kombu.utils import functional

from celery_tenancy.compat import private
from celery_tenancy.patches.worker import on_child_exit
from tests.harness.processes import ROOT


def test_no_other_module_touches_a_private_attribute():
    # Not counted: our own objects, and what Python documents despite its underscore.
    ours, documented = r"(?<!self)(?<!cls)(?<!earlier)(?<!tenant)", "make|replace|fields|[gs]et_running_loop"
    pattern = re.compile(rf"{ours}(?<!os)\._(?!_|{documented}|tenancy|pool\")[a-z]\w*")
    package = ROOT / "celery_tenancy"
    touched = {path.relative_to(package): pattern.findall(path.read_text()) for path in package.rglob("*.py")}
    assert {path.parts[0] for path, found in touched.items() if found} == {"compat"}, {
        str(path): found for path, found in touched.items() if found and path.parts[0] != "compat"
    }


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (Request, "_apply_result _already_revoked _already_cancelled _announce_revoked("),
        (asynpool.AsynPool, "self._cache self._active_writers job._writer job._write_to _flush_writer("),
        (asynpool.AsynPool, "self._all_inqueues self._busy_workers self.outbound_buffer self._waiting_to_start"),
        (asynpool.AsynPool.on_process_alive, "self._fileno_to_inq[proc.inqW_fd]"),
        (asynpool.AsynPool._track_child_process, "self._event_process_exit,"),
        (asynpool.AsynPool._create_write_handlers, "job._payload send(header, send(body, hub.consolidate_callback"),
        (asynpool.AsynPool.register_with_event_loop, "self._create_write_handlers(hub) add(self.on_poll_start)"),
        (asynpool.ResultHandler, "self._recv_message recv_message(add_reader,"),
        (amqp.transport.TCPTransport.write, "self._write(s)"),
        (thread.ApplyResult, "self.f"),
        (gevent.TaskPool, "self._pool"),
        (AMQP, "_create_task_sender("),
        (Queues, "self._consume_from"),
        (type(regen(iter(()))), "self.__done"),
        (kombu.Consumer, "self._active_tags"),
        (virtual.Message, "self._raw"),
        (RedisChannel, "_connparams( self.connection._deliver("),
        (Backend, "_call_task_errbacks("),
        (Tasks.start, "channel_qos.can_consume"),
        (kombu.Message, "_decoded_cache _state"),
        (RedisQoS.ack, "_remove_from_indices(delivery_tag).execute()"),
        (redis.connection.AbstractConnection, "self._sock"),
        (functional.retry_over_time, "sleep("),
    ],
)
def test_the_names_are_still_there(owner, names):
    assert [name for name in names.split() if name not in inspect.getsource(owner)] == []


def test_the_announcement_has_the_arguments_that_we_replace():
    assert list(inspect.signature(Request._announce_revoked).parameters)[1:] == [
        "reason",
        "terminated",
        "signum",
        "expired",
    ]


def test_a_pool_hears_of_a_childs_exit_only_once_the_child_can_be_reaped():
    class Child:
        answers = iter([None, None, -9, -9])
        exitcode = property(lambda self: next(self.answers))

    seen = []
    on_child_exit(lambda hub, process: seen.append(process.exitcode), None, None, Child())
    assert seen == [-9]


def test_chains_and_the_registry():
    app = Celery(set_as_current=False)
    assert isinstance(chain(signature("a"), signature("b")), private.Chain)
    assert (private.registered_task(app, "celery.chord"), app.finalized) == (None, False)
    assert app.tasks["celery.chord"] is private.registered_task(app, "celery.chord")


def test_kombus_pool_is_made_without_connecting():
    connection = kombu.Connection("redis://me:secret@127.0.0.1:1/3", transport_options={"socket_timeout": 7})
    options = SimpleNamespace(**private.redis_pool(connection).connection_kwargs)
    assert (options.username, options.password, options.db, options.socket_timeout) == ("me", "secret", 3, 7)
    with pytest.raises(kombu.exceptions.OperationalError), private.library_errors(connection):
        raise connection.connection_errors[0]
