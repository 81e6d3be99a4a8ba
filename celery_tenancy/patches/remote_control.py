"""Celery's remote control, made durable: in the client, and in the worker that hears it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from celery.worker import state
from celery.worker.control import Panel
from kombu.exceptions import OperationalError
from kombu.utils.functional import maybe_list

from ..app.extension import extension_of
from ..control.commands import REVOKES, Commands, has_store, revoke_marks
from ..model.errors import ConfigurationError
from ..store.removal import id_mark

logger = logging.getLogger(__name__)

PING_SECONDS = 3


def broadcast(
    original: Callable[..., Any], control: Any, command: str, arguments: Any = None, *args: Any, **options: Any
) -> Any:
    if command not in (*REVOKES, "rate_limit") or not has_store(control.app):
        return original(control, command, arguments, *args, **options)
    given, commands = {**options, **(arguments or {})}, Commands(control.app)
    if command == "rate_limit":
        commands.set_task_rate(given["task_name"], given["rate_limit"])
        return original(control, command, arguments, *args, **options)
    try:
        commands.revoke(revoke_marks(command, given))
    except OperationalError as error:
        # A plain task needs only the broadcast. For ours, a worker that hears it stores it when Redis is back.
        replies = original(control, command, arguments, *args, **options)
        if not control.ping(timeout=PING_SECONDS, limit=1):
            raise
        logger.warning("The workers have the revoke, and store it when they can. %s", error)
        return replies
    return original(control, command, arguments, *args, **options)


def purge(original: Callable[..., int], control: Any, *args: Any, **options: Any) -> int:
    purged, app = 0, control.app
    if has_store(app):
        extension_of(app).queues.add_tier_queues()
        purged = Commands(app).purge(list(app.amqp.queues.consume_from))
    return purged + (original(control, *args, **options) or 0)


def on_revoke(
    original: Any, panel: Any, task_id: Any, terminate: bool = False, signal: Any = None, **options: Any
) -> Any:
    """Celery would store REVOKED for a task that runs elsewhere, and leave the task's canvas hanging."""
    ids = list(maybe_list(task_id) or ())
    if not extension_of(panel.app).has_tasks:
        return original(panel, task_id, terminate=terminate, signal=signal, **options)
    marks = [id_mark(each) for each in ids]
    try:
        found = Commands(panel.app).revoke(marks)
    except OperationalError:
        # Which are ours is unknown, so no result is stored yet. Celery's set stops either kind from starting here.
        panel.consumer.tenancy_node.on_revoke(marks)
        found = ["cancelled"] * len(ids)
    ours = {each for each, answer in zip(ids, found, strict=True) if answer != "unknown"}
    state.revoked.update(ours)
    if terminate:
        for request in filter(None, map(state.requests.get, ours)):
            # On the threads and solo pools, only the abort signal can stop a task.
            with contextlib.suppress(NotImplementedError):
                request.terminate(panel.consumer.pool, signal=signal)
    others = [each for each in ids if each not in ours]
    if others:
        return original(panel, others, terminate=terminate, signal=signal, **options)
    return {"ok": f"tasks {ours} flagged as revoked"}


def on_rate_limit(original: Any, panel: Any, task_name: str, rate_limit: Any, **options: Any) -> Any:
    try:
        if extension_of(panel.app).has_tasks and Commands(panel.app).set_task_rate(task_name, rate_limit):
            return {"ok": "new rate limit set successfully"}
    except ConfigurationError as error:
        return {"error": str(error)}
    return original(panel, task_name, rate_limit, **options)


def on_terminate(_original: Any, panel: Any, signal: Any, task_id: Any, **_: Any) -> Any:
    return Panel.data["revoke"](panel, task_id, True, signal)
