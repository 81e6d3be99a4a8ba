"""Text that names one failure. A task's id may not, since a sender can use an id again."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone

from .history import FailedTask

_REFERENCE = re.compile(r"(.*)@failure-([0-9]+)", re.DOTALL)


def reference(failure: FailedTask) -> str:
    # A job's number is the microsecond at which it was sent.
    job = (failure.sent_at - datetime(1970, 1, 1, tzinfo=timezone.utc)) // timedelta(microseconds=1)
    return f"{failure.id}@failure-{job}"


def id_and_job(failure: object) -> tuple[str, str | None]:
    """Of a ``FailedTask``, of its reference, or of a task's id, which names no job."""
    text = reference(failure) if isinstance(failure, FailedTask) else str(failure)
    parts = _REFERENCE.fullmatch(text)
    return (parts[1], parts[2]) if parts else (text, None)
