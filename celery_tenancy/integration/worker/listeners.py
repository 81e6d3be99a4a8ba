"""Threads that listen while the worker's own loop cannot: in warm shutdown, and in mid-task on the solo pool."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.worker import control, state
from kombu.exceptions import OperationalError
from kombu.utils.functional import maybe_list

from ...rules.errors import ConfigurationError
from ...store import removal, work
from .. import remote
from ..abort import REVOKED
from ..runtime import runtime_of
from .chores import RETRY_SECONDS

if TYPE_CHECKING:
    from .node import Node

logger = logging.getLogger(__name__)

QUIET_SECONDS = 5


def start(node: Node) -> None:
    threading.Thread(target=_hear_notices, args=(node,), name="tenancy-notices", daemon=True).start()
    if node.app.conf.worker_enable_remote_control and node.consumer.conninfo.supports_exchange_type("fanout"):
        threading.Thread(target=_overhear_revokes, args=(node,), name="tenancy-revokes", daemon=True).start()


def _hear_notices(node: Node) -> None:
    while not node.closed:
        with contextlib.suppress(OperationalError):
            for notice in work.notices(node.runtime.link, node.id, QUIET_SECONDS):
                if node.closed:
                    return
                _on_notice(node, notice or "")
        # While nothing can be heard, as under an ACL that forbids it, renewing the lease brings the news.
        node.lease.chore.poke()
        time.sleep(RETRY_SECONDS)


def _on_notice(node: Node, notice: str) -> None:
    kind, _, ticket = notice.partition(" ")
    if kind == "revoke":
        node.abort_tickets([ticket], REVOKED)
    elif kind == "work":
        node.redis_source.rouse()
    elif kind == "changed":
        node.broker_source.reconsider()
    elif kind == "subscribed":
        node.lease.chore.poke()


def _overhear_revokes(node: Node) -> None:
    """Stores the revokes of clients that lack this package, such as Flower."""

    def on_message(body: dict[str, Any], _message: Any) -> None:
        if body.get("method") in remote.REVOKES:
            marks = remote.revoke_marks(body["method"], body.get("arguments") or {})
            node.clerk.add(partial(remote.revoke, node.runtime, marks))

    while not node.closed:
        try:
            with node.app.connection_for_read() as connection:
                mailbox = node.app.control.mailbox.Node(
                    f"{node.consumer.hostname}.tenancy", channel=connection.channel()
                )
                mailbox.listen(callback=on_message)
                while not node.closed:
                    with contextlib.suppress(TimeoutError):
                        connection.drain_events(timeout=QUIET_SECONDS)
        except Exception as error:
            logger.debug("Cannot listen for revokes: %r", error)
            time.sleep(RETRY_SECONDS)


def _revoke(
    original: Any, panel: Any, task_id: Any, terminate: bool = False, signal: Any = None, **options: Any
) -> Any:
    """Celery would store REVOKED for a task that runs elsewhere, and leave the task's canvas hanging."""
    runtime, ids = runtime_of(panel.app), list(maybe_list(task_id) or ())
    if not runtime.has_tasks:
        return original(panel, task_id, terminate=terminate, signal=signal, **options)
    found = remote.revoke(runtime, [removal.id_mark(each) for each in ids])
    ours = {each for each, answer in zip(ids, found, strict=True) if answer != "unknown"}
    if terminate:
        for request in filter(None, map(state.requests.get, ours)):
            # On the threads and solo pools, only the abort signal can stop a task.
            with contextlib.suppress(NotImplementedError):
                request.terminate(panel.consumer.pool, signal=signal)
    others = [each for each in ids if each not in ours]
    if others:
        return original(panel, others, terminate=terminate, signal=signal, **options)
    return {"ok": f"tasks {ours} flagged as revoked"}


def _rate_limit(original: Any, panel: Any, task_name: str, rate_limit: Any, **options: Any) -> Any:
    try:
        if remote.set_task_rate(runtime_of(panel.app), task_name, rate_limit):
            return {"ok": "new rate limit set successfully"}
    except ConfigurationError as error:
        return {"error": str(error)}
    return original(panel, task_name, rate_limit, **options)


def wrap_control_commands() -> None:
    commands = control.Panel.data
    if not isinstance(commands["revoke"], partial):
        revoke = commands["revoke"] = partial(_revoke, commands["revoke"])
        commands["terminate"] = lambda panel, signal, task_id, **_: revoke(panel, task_id, True, signal)
        commands["rate_limit"] = partial(_rate_limit, commands["rate_limit"])
