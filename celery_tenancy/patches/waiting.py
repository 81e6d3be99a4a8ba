"""Waiting for the result of a chain or chord.

After every message from the backend, Celery's ``get()`` asks it about each unfinished task before the awaited one. That
is quadratic in a chord's size, and takes more CPU than running the chord does.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from celery import states

from ..app.extension import extension_of

#: While no message comes, Celery asks each second.
ASK_SECONDS = 0.5


def wait_for_pending(original: Callable[..., Any], backend: Any, result: Any, /, *args: Any, **options: Any) -> Any:
    """Asks when a message tells of a failure, when the result is there, and otherwise twice a second at most."""
    ask, listener = options.get("on_interval"), options.get("on_message")
    if not (ask and result.parent and extension_of(backend.app).in_use):
        return original(backend, result, *args, **options)
    ask_at = time.monotonic() + ASK_SECONDS

    def on_message(meta: dict[str, Any]) -> None:
        nonlocal ask_at
        if meta["status"] in states.PROPAGATE_STATES:
            ask_at = 0
        if listener:
            listener(meta)

    def on_interval() -> None:
        nonlocal ask_at
        if result.on_ready.ready or time.monotonic() >= ask_at:
            ask()
            ask_at = time.monotonic() + ASK_SECONDS

    return original(backend, result, *args, **{**options, "on_message": on_message, "on_interval": on_interval})
