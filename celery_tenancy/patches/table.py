"""Every method of Celery's that the package wraps. Each wrapper leaves alone an app that does not use the package.

Some are on Celery's classes, because ``send_task`` and ``revoke`` can come before any task is bound to an app.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from enum import Enum, auto
from functools import wraps
from operator import attrgetter
from typing import Any, NamedTuple

import celery
from celery import signals
from celery.app import trace
from celery.app.amqp import AMQP
from celery.app.control import Control
from celery.backends.asynchronous import AsyncBackendMixin
from celery.backends.base import Backend
from celery.bin.purge import purge as purge_command
from celery.bin.worker import worker as worker_command
from celery.result import AsyncResult
from celery.worker.consumer import consumer as consumer_module
from celery.worker.control import Panel
from celery.worker.worker import WorkController
from kombu.utils import functional

from ..app import pickling
from ..compat import prefork, private
from ..sending import calls, canvas, capture
from ..slots.beat import drive_slot_processors
from ..tasks import declarations
from ..tasks.abort_channel import prepare_child
from . import command_line, remote_control, tracing, transport, waiting, worker


class Moment(Enum):
    IMPORT = auto()
    #: A worker makes its boot steps.
    BOOT = auto()
    #: A worker has connected to the broker, for the first time or again.
    CONNECT = auto()


class Patch(NamedTuple):
    moment: Moment
    #: The class, object or dict, or the path to it from the worker's consumer.
    owner: Any
    name: str
    #: Takes the original, then the consumer unless the moment is IMPORT, then the original's arguments.
    wrapper: Callable[..., Any]
    applies: Callable[[Any], bool] = lambda consumer: True
    #: The wrapper takes no arguments of the original's, and returns its replacement. That spares a hot path one call.
    is_decorator: bool = False


IMPORT, BOOT, CONNECT = Moment
PATCHES = (
    Patch(IMPORT, celery.Celery, "send_task", calls.around_send_task, is_decorator=True),
    Patch(IMPORT, celery.Celery, "_task_from_fun", declarations.checked),
    Patch(IMPORT, celery.Celery, "register_task", declarations.checked),
    Patch(IMPORT, celery.Celery, "__reduce_keys__", pickling.reduce_keys),
    Patch(IMPORT, trace, "build_tracer", tracing.build_tracer),
    Patch(IMPORT, consumer_module, "build_tracer", tracing.build_consumers_tracer),
    Patch(IMPORT, AMQP, "_create_task_sender", capture.create_task_sender),
    Patch(IMPORT, private.Chain, "run", canvas.chain_run),
    Patch(IMPORT, private.Chain, "set", canvas.set_options),
    Patch(IMPORT, celery.group, "apply_async", canvas.apply_async),
    Patch(IMPORT, celery.group, "set", canvas.set_options),
    Patch(IMPORT, celery.chord, "apply_async", canvas.apply_async),
    Patch(IMPORT, celery.chord, "run", canvas.chord_run),
    Patch(IMPORT, celery.chord, "set", canvas.set_options),
    Patch(IMPORT, Backend, "chord_error_from_stack", canvas.chord_error),
    Patch(IMPORT, AsyncBackendMixin, "wait_for_pending", waiting.wait_for_pending),
    Patch(IMPORT, Control, "broadcast", remote_control.broadcast),
    Patch(IMPORT, Control, "purge", remote_control.purge),
    Patch(IMPORT, Panel.data, "revoke", remote_control.on_revoke),
    Patch(IMPORT, Panel.data, "terminate", remote_control.on_terminate),
    Patch(IMPORT, Panel.data, "rate_limit", remote_control.on_rate_limit),
    Patch(IMPORT, purge_command, "callback", command_line.purge),
    Patch(IMPORT, worker_command, "callback", command_line.worker),
    Patch(IMPORT, WorkController, "setup_queues", worker.setup_queues),
    Patch(IMPORT, WorkController, "setup_includes", worker.setup_includes),
    Patch(BOOT, "controller", "wait_for_soft_shutdown", worker.begin_shutdown),
    Patch(BOOT, "controller", "signal_consumer_close", worker.begin_shutdown),
    Patch(BOOT, "", "add_task_queue", worker.change_queues),
    Patch(BOOT, "", "cancel_task_queue", worker.change_queues),
    Patch(BOOT, functional, "sleep", worker.sleep, worker.is_green),
    Patch(CONNECT, "pool", "flush", worker.flush_pool, worker.has_async_children),
    Patch(CONNECT, "pool._pool", "_event_process_exit", worker.on_child_exit, worker.has_async_children),
    Patch(CONNECT, "pool._pool", "_create_write_handlers", prefork.create_write_handlers, worker.has_async_children),
    Patch(
        CONNECT,
        prefork.READER,
        "_recv_message",
        prefork.reading_from_children,
        worker.has_async_children,
        is_decorator=True,
    ),
    Patch(CONNECT, "task_consumer.channel.qos", "can_consume", worker.can_consume, worker.disables_prefetch),
    Patch(CONNECT, "connection.transport", "_deliver", transport.deliver, transport.is_virtual),
    Patch(CONNECT, "connection", "drain_events", worker.drain_tasks, worker.blocks_on_redis),
    Patch(CONNECT, "connection.transport", "drain_events", worker.drain_or_restart, worker.blocks_on_amqp),
    Patch(CONNECT, "event_dispatcher.connection", "drain_events", worker.drain_events, worker.blocks_on_events),
)


def _wrapped(original: Any, patch: Patch, *context: Any) -> Any:
    wrapper = patch.wrapper
    if getattr(original, "tenancy_wrapper", None) is wrapper:
        return original

    def passing_on(*args: Any, **options: Any) -> Any:
        return wrapper(original, *context, *args, **options)

    wrapped = wraps(original)(wrapper(original, *context) if patch.is_decorator else passing_on)
    vars(wrapped)["tenancy_wrapper"] = wrapper
    return wrapped


def apply(moment: Moment, *consumer: Any) -> None:
    for patch in PATCHES:
        if patch.moment is moment and (not consumer or patch.applies(*consumer)):
            owner = patch.owner
            if isinstance(owner, str):
                owner = attrgetter(owner)(*consumer) if owner else consumer[0]
            if isinstance(owner, MutableMapping):
                owner[patch.name] = _wrapped(owner[patch.name], patch)
            else:
                setattr(owner, patch.name, _wrapped(getattr(owner, patch.name), patch, *consumer))


def install() -> None:
    apply(IMPORT)
    AsyncResult.duplicate = False  # type: ignore[attr-defined]
    private.hide_settings("tenancy_redis")
    signals.beat_init.connect(drive_slot_processors)
    signals.worker_process_init.connect(prepare_child)
