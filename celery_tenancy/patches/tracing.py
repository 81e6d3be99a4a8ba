"""What the package changes in the making of Celery's tracer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from celery.app import trace

from ..app.extension import extension_of
from ..tasks.base import AbortableTask


def build_tracer(original: Callable[..., Any], name: str, task: Any, *args: Any, **options: Any) -> Any:
    """Celery heeds ``worker_deduplicate_successful_tasks`` only under ``acks_late``, as only then can a task come
    twice. From the Redis backlog any task can.
    """
    app = task.app
    is_wanted = isinstance(task, AbortableTask) and app.conf.worker_deduplicate_successful_tasks and not task.acks_late
    if not is_wanted or options.get("eager") or extension_of(app).backlog_name != "redis":
        return original(name, task, *args, **options)
    task.acks_late = True
    try:
        return original(name, task, *args, **options)
    finally:
        task.acks_late = False


def build_consumers_tracer(_original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The consumer's module imports the function by name, and the package imports that module early. Without this, the
    pools that have no children would miss whatever wraps the function later, as ``sentry_sdk.init()`` does.
    """
    return trace.build_tracer(*args, **options)
