"""Threads that listen while the worker's own loop cannot: in warm shutdown, and in mid-task on the solo pool."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

from celery.platforms import signals
from celery.utils.functional import noop
from kombu.exceptions import OperationalError

from ..control.commands import REVOKES, revoke_marks
from ..store import work
from ..store.connection import Store
from .routine import RETRY_SECONDS

logger = logging.getLogger(__name__)

QUIET_SECONDS = 5


def hear_notices(
    store: Store, worker: str, handlers: Mapping[str, Callable[..., object]], closed: threading.Event
) -> None:
    """A notice is its kind, and perhaps a subject for that kind's handler."""
    while not closed.is_set():
        with contextlib.suppress(OperationalError):
            for notice in work.notices(store, worker, QUIET_SECONDS):
                if closed.is_set():
                    return
                kind, *subject = (notice or "").split(" ", 1)
                handlers.get(kind, noop)(*subject)
        # While nothing can be heard, as under an ACL that forbids it, the worker has to ask.
        handlers["subscribed"]()
        closed.wait(RETRY_SECONDS)


def overhear_revokes(
    app: Any, hostname: str, on_revoke: Callable[[list[str], int | None], None], closed: threading.Event
) -> None:
    """For the revokes of clients that lack this package, such as Flower."""

    def on_message(body: dict[str, Any], _message: Any) -> None:
        if body.get("method") in REVOKES:
            given = body.get("arguments") or {}
            terminates = body["method"] == "terminate" or given.get("terminate")
            signum = int(signals.signum(given.get("signal") or "TERM")) if terminates else None
            on_revoke(revoke_marks(body["method"], given), signum)

    while not closed.is_set():
        try:
            with app.connection_for_read() as connection:
                app.control.mailbox.Node(f"{hostname}.tenancy", channel=connection.channel()).listen(
                    callback=on_message
                )
                while not closed.is_set():
                    with contextlib.suppress(TimeoutError):
                        connection.drain_events(timeout=QUIET_SECONDS)
        except Exception as error:
            logger.debug("Cannot listen for revokes: %r", error)
            closed.wait(RETRY_SECONDS)
