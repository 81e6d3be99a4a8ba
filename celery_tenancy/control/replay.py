"""Making a new task of one that failed."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from celery import signature
from kombu import compression, serialization
from kombu.exceptions import ContentDisallowed, DecodeError

from ..model.errors import TenancyError
from ..store import bodies, failures
from ..store.connection import Store
from ..store.failures import Kept, Replay
from ..store.messages import Envelope

_CHORD_OPTIONS = ("chord", "group_id", "group_index")


def _outside_its_chord(link: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in link.get("options", {}).items() if name not in _CHORD_OPTIONS}
    return {**link, "options": options}


def _ids_in(app: Any, links: Sequence[Any]) -> Iterator[str]:
    for link in (signature(each, app=app) for each in links):
        yield from filter(None, [link.options.get("task_id")])
        yield from _ids_in(app, [body] if (body := getattr(link, "body", None)) else [])


def _renewed(app: Any, failed: Envelope, task_id: str) -> tuple[Envelope, list[str]]:
    """The new task's message, and the ids of the links that follow it.

    Its chord has counted the failure, so the task and the end of its chain leave that chord.
    """
    envelope = bodies.with_id(failed, task_id)
    envelope.headers.update(retries=0, eta=None, expires=None, group=None, group_index=None)
    envelope.properties["reply_to"] = app.thread_oid
    serializer = serialization.registry.type_to_name.get(envelope.content_type)  # type: ignore[attr-defined]
    accept = serialization.prepare_accept_content(app.conf.accept_content)
    # A body that cannot be read told its canvas nothing, so it goes as it is.
    with contextlib.suppress(ContentDisallowed, DecodeError, TypeError, ValueError):
        args, kwargs, embedded = envelope.as_message("", accept).decode()
        chain = (embedded or {}).get("chain")
        if chain or (embedded or {}).get("chord"):
            embedded = {**embedded, "chord": None, "chain": chain and [_outside_its_chord(link) for link in chain]}
            body: Any = serialization.dumps((args, kwargs, embedded), serializer)[2]
            if "compression" in envelope.headers:
                body = compression.compress(body, envelope.headers["compression"])[0]
            return envelope._replace(body=body), list(_ids_in(app, chain or ()))
    return envelope, []


def replay(app: Any, store: Store, failed: Sequence[Kept]) -> list[Replay]:
    """Returns the new tasks. A failure that somebody else has taken meanwhile makes none."""
    replays = []
    for kept in failed:
        if kept.info.argsrepr is None:
            raise TenancyError(f"Task {kept.info.id!r} cannot be replayed: its message was not kept, or is damaged.")
        envelope, links = _renewed(app, Envelope.unpack(kept.message), task_id := str(uuid.uuid4()))
        _forget_failures(app, links)
        replays.append(Replay(kept.job, task_id, envelope.pack()))
    return failures.take(store, replays) if replays else []


def _forget_failures(app: Any, task_ids: Sequence[str]) -> None:
    """Celery gave each later link the failure as its result, which ``get`` would raise at once."""
    with contextlib.suppress(NotImplementedError):  # from a backend that stores nothing
        for task_id in task_ids if app.conf.result_backend else ():
            if app.backend.get_task_meta(task_id, cache=False)["status"] == "FAILURE":
                app.backend.forget(task_id)
