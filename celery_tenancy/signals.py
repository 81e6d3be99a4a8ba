"""Celery signals for the package's events. The sender is the task, or for ``queue_paused`` the queue's name."""

from celery.utils.dispatch import Signal

#: On a worker, when a rate limit or a ``RetryAfter`` holds tasks back. ``countdown`` is in seconds.
task_rate_limited = Signal(name="task_rate_limited", providing_args=["tenant", "limit", "group", "countdown"])

#: In the sender, just before it raises ``exception``.
enqueue_refused = Signal(name="enqueue_refused", providing_args=["tenant", "exception"])

#: In the process that ran the task, when an attempt whose abort signal fired has stopped.
task_aborted = Signal(name="task_aborted", providing_args=["task_id", "tenant", "reason"])

#: Where the pause is made. ``task_id`` is the task that failed, under ``pause_on_error``, and else None.
queue_paused = Signal(name="queue_paused", providing_args=["queue", "task_id"])
