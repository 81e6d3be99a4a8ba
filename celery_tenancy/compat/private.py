"""Every touch of a private part of Celery or the libraries under it. ``tests/compat`` pins each one."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from celery import _state as celery_state
from celery import canvas
from celery.app import utils as app_utils
from celery.utils import functional
from kombu.transport.pyamqp import Channel as AmqpChannel
from kombu.transport.redis import QoS as RedisQoS
from kombu.transport.virtual import QoS as VirtualQoS
from kombu.utils.imports import symbol_by_name

#: The class behind ``chain(...)`` and ``a | b``.
Chain: Any = canvas._chain

#: Where a message of a virtual transport is marked with its queue.
CAME_FROM = "tenancy_queue"


def registered_task(app: Any, name: str) -> Any:
    """Unlike ``app.tasks``, this does not finalize the app."""
    return app._tasks.get(name)


def configuration_keys(app: Any) -> tuple[str, list[tuple[str, Any]]]:
    """The app's namespace, and each key with the mapping that holds it, in order of precedence."""
    app.conf.get("broker_url")  # loads a configuration that is still pending
    conf = app._conf.data if hasattr(type(app._conf), "data") else app._conf
    return conf.prefix or "", [(key, mapping) for mapping in conf.maps for key in list(mapping) if isinstance(key, str)]


def _unconnected_channel(connection: Any) -> Any:
    channel = object.__new__(connection.transport.Channel)
    channel.connection = connection.transport
    for option in set(channel.from_transport_options) & set(connection.transport_options):
        setattr(channel, option, connection.transport_options[option])
    return channel


def redis_pool(connection: Any) -> Any:
    """The pool that kombu would use, with its TLS, Sentinel and credential options, made without connecting."""
    return _unconnected_channel(connection)._get_pool()


def redis_options(connection: Any) -> dict[str, Any]:
    """What kombu would make its pool from."""
    return dict(_unconnected_channel(connection)._connparams())


def is_still_generating(members: Any) -> bool:
    """Whether a canvas's members come from a generator that has more to give."""
    return isinstance(members, functional._regen) and not members._regen__done  # type: ignore[attr-defined]


def all_apps() -> list[Any]:
    return list(celery_state._get_active_apps())  # type: ignore[attr-defined]


def has_selection(queues: Any) -> bool:
    """Whether ``-Q`` chose among an app's queues."""
    return queues._consume_from is not None


def queue_of(consumer: Any, message: Any) -> str | None:
    """The queue that a message came from, if the transport tells."""
    tag = (message.delivery_info or {}).get("consumer_tag")
    tagged = (name for name, active in consumer._active_tags.items() if active == tag)
    return getattr(message, "_raw", {}).get(CAME_FROM) if tag is None else next(tagged, None)


def sqs_name(transport_options: dict[str, Any], queue: str) -> str:
    """What kombu calls the queue on SQS, worked out without connecting."""
    channel = object.__new__(symbol_by_name("kombu.transport.SQS:Channel"))
    channel.queue_name_prefix = transport_options.get("queue_name_prefix", "")
    return str(channel.canonical_queue_name(queue))


def sqs_has(channel: Any, queue: str) -> bool:
    """Whether the queue was there when the channel opened."""
    return channel.canonical_queue_name(queue) in channel._queue_cache


def socket_of(redis_connection: Any) -> int:
    return int(redis_connection._sock.fileno())


def library_errors(connection: Any) -> Any:
    """A context in which the transport's errors become kombu's ``OperationalError``."""
    return connection._reraise_as_library_errors()


def call_errbacks(backend: Any, request: Any, error: Exception) -> None:
    backend._call_task_errbacks(request, error, None)


def recovering(method: Callable[..., Any], recover: Callable[[Exception, Callable[[], Any]], Any]) -> Any:
    """If ``method`` raises, ``recover`` gets the error and a function that makes the call again."""

    @wraps(method)
    def call(*args: Any, **options: Any) -> Any:
        try:
            return method(*args, **options)
        except Exception as error:
            return recover(error, partial(method, *args, **options))

    return call


#: Takes a pipeline and its ``execute``, and stands in for that.
pipeline_hook: ContextVar[Callable[[Any, Callable[[], Any]], Any] | None] = ContextVar("pipeline_hook", default=None)


def recover_commands(client: Any, recover: Callable[[Exception, Callable[[], Any], list[Any]], Any]) -> None:
    """Like ``recovering``, for a redis-py client. ``recover`` gets the commands too, and returns their replies."""
    make_pipeline, execute_command = client.pipeline, client.execute_command

    def run_command(*words: Any, **options: Any) -> Any:
        try:
            return execute_command(*words, **options)
        except Exception as error:
            return recover(error, lambda: [execute_command(*words, **options)], [words])[0]

    def run_pipeline(pipe: Any, *args: Any, **options: Any) -> Any:
        stack = list(pipe.command_stack)

        def send() -> Any:
            # A pipeline forgets its commands when it fails.
            pipe.command_stack = list(stack)
            return type(pipe).execute(pipe, *args, **options)

        try:
            return send()
        except Exception as error:
            return recover(error, send, [words for words, _ in stack])

    def pipeline(*args: Any, **options: Any) -> Any:
        pipe, hook = make_pipeline(*args, **options), pipeline_hook.get()
        execute = partial(run_pipeline, pipe)
        pipe.execute = partial(hook, pipe, execute) if hook else execute
        return pipe

    client.execute_command, client.pipeline = run_command, pipeline


def ack_together(channel: Any, messages: Iterable[Any]) -> None:
    """On Redis and RabbitMQ this takes one write, where kombu takes one for each message."""
    if isinstance(getattr(channel, "qos", None), RedisQoS):
        _ack_in_pipeline(channel, messages)
        return
    with _one_write(channel.connection.transport) if isinstance(channel, AmqpChannel) else contextlib.nullcontext():
        for message in messages:
            message.ack()


@contextlib.contextmanager
def _one_write(transport: Any) -> Iterator[None]:
    frames = bytearray()
    write, transport._write = transport._write, frames.extend
    try:
        yield
    finally:
        transport._write = write
        transport.write(frames)


def _ack_in_pipeline(channel: Any, messages: Iterable[Any]) -> None:
    with channel.conn_or_acquire() as client, client.pipeline() as pipeline:
        for message in messages:
            channel.qos._remove_from_indices(message.delivery_tag, pipeline)
        pipeline.execute()
    for message in messages:
        VirtualQoS.ack(channel.qos, message.delivery_tag)
        message._state = "ACK"


def forget_payload(message: Any) -> None:
    message._decoded_cache = None


def hide_settings(pattern: str) -> None:
    """Has ``celery report`` and ``inspect conf`` mask these settings too."""
    names = vars(app_utils)
    names["HIDDEN_SETTINGS"] = re.compile(f"{names['HIDDEN_SETTINGS'].pattern}|{pattern}", re.IGNORECASE)


def pool_size(pool: Any) -> int:
    # On Celery 5.6 a green pool's num_processes is the number in use.
    return int(pool._pool.size if pool.is_green else pool.num_processes)


def idle_children(pool: Any) -> int:
    """A prefork pool's children that are up and have no job, less one for each job that is yet to be written."""
    inner = pool._pool
    return len(inner._all_inqueues - inner._busy_workers) - len(inner.outbound_buffer)


def child_pids(pool: Any) -> list[int]:
    if pool.is_green:
        return []
    return [process.pid for process in list(getattr(pool._pool, "_pool", ()))]


def remember_job(request: Any, job: Any) -> None:
    """``Request.terminate`` reaches the pool's job through this."""
    request._apply_result = None if job is None else weakref.ref(job)


def on_revoked_announcement(request_class: Any, replacement: Callable[[Any, bool, Any], None]) -> Any:
    """A subclass that leaves announcing a revoke to us, so that it comes once the task has stopped."""

    def announce(request: Any, _reason: str, terminated: bool, signum: Any, _expired: bool) -> None:
        request._already_revoked = True
        replacement(request, terminated, signum)

    return type(request_class.__name__, (request_class,), {"_announce_revoked": announce})


def was_cancelled(request: Any) -> bool:
    """Whether the worker stopped it, for a cold shutdown or a lost connection."""
    return bool(request._already_cancelled)


def finish_writes(pool: Any) -> None:
    """Takes the place of a prefork pool's ``flush``, which forgets jobs on a reconnection with no callback.

    Each job has a slot, so none needs dropping. Only a write that the event loop left half done must be ended.
    """
    for job in list(pool._pool._cache.values()):
        writer = getattr(job, "_writer", None) and job._writer()
        if writer in pool._pool._active_writers:
            pool._pool._flush_writer(job._write_to, writer)


def when_job_exits(job: Any, callback: Callable[[Any], None]) -> None:
    """The threads and gevent pools call nothing back if Celery's tracer raises."""
    if hasattr(job, "f"):
        job.f.add_done_callback(callback)
    elif hasattr(job, "link"):
        job.link(callback)


def cancel_unstarted(job: Any) -> bool:
    """Takes a job out of a thread pool's queue, unless a thread has it."""
    return bool(job.f.cancel())
