"""Where the package enters Celery. Each hook leaves alone an app that does not use the package.

They are on Celery's classes because ``send_task`` and ``revoke`` can come before any task is bound to an app.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import celery
from celery import signals
from celery.app.control import Control
from celery.backends.base import Backend
from celery.worker.worker import WorkController

from . import beat, canvas, private, remote, sending
from .inbox import prepare_child
from .runtime import runtime_of

STEP = "celery_tenancy.integration.worker.step:TenancyStep"


def wrap(owner: Any, name: str, make: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(make(original)))


def _wrap_setup_queues(original: Callable[..., None]) -> Callable[..., None]:
    # Unlike a signal's receiver, this can stop start-up by raising.
    def setup_queues(worker: Any, *args: Any, **options: Any) -> None:
        runtime_of(worker.app).add_tier_queues()
        original(worker, *args, **options)

    return setup_queues


def _wrap_setup_includes(original: Callable[..., None]) -> Callable[..., None]:
    def setup_includes(worker: Any, *args: Any, **options: Any) -> None:
        original(worker, *args, **options)
        if runtime_of(worker.app).in_use:
            worker.app.steps["consumer"].add(STEP)

    return setup_includes


def install() -> None:
    wrap(celery.Celery, "send_task", sending.wrap_send_task)
    wrap(private.Chain, "run", canvas.wrap_chain_run)
    wrap(celery.group, "apply_async", canvas.wrap_apply_async)
    wrap(celery.chord, "apply_async", canvas.wrap_apply_async)
    wrap(celery.chord, "run", canvas.wrap_chord_run)
    for kind in (private.Chain, celery.group, celery.chord):
        wrap(kind, "set", canvas.wrap_set)
    wrap(Backend, "chord_error_from_stack", canvas.wrap_chord_error)
    wrap(Control, "broadcast", remote.wrap_broadcast)
    wrap(Control, "purge", remote.wrap_purge)
    wrap(WorkController, "setup_queues", _wrap_setup_queues)
    wrap(WorkController, "setup_includes", _wrap_setup_includes)
    private.hide_settings("tenancy_redis")
    signals.beat_init.connect(beat.drive_slot_processors)
    signals.worker_process_init.connect(prepare_child)
