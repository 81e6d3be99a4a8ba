"""Large messages, which go by plain commands. Lua would copy and hash each one, and hold Redis meanwhile."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from redis.exceptions import OutOfMemoryError

from ..model.errors import StoreUnavailable
from .connection import Store
from .messages import Envelope

LARGEST_INLINE = 64 * 1024
#: The script that files a message keeps it. This only clears up after a sender that died before that.
UNFILED_SECONDS = 3600
BALLAST_PIECE = 2**20


class HasMessage(Protocol):
    message: bytes
    body: str | None


def _put(store: Store, name: str, message: bytes, pauses: Iterable[float]) -> None:
    for pause in pauses:
        try:
            with store.client() as client:
                client.set(store.prefix + name, message, ex=UNFILED_SECONDS)
            return
        except StoreUnavailable as error:
            if isinstance(error.__cause__, OutOfMemoryError):
                raise
            time.sleep(pause)
    with store.client() as client:
        client.set(store.prefix + name, message, ex=UNFILED_SECONDS)


@contextlib.contextmanager
def set_aside(
    store: Store, jobs: Sequence[HasMessage], patience: Callable[[], Iterable[float]], *, insist: bool
) -> Iterator[None]:
    """Puts the large messages under keys of their own, and removes those that are not filed if that fails."""
    try:
        for job in jobs:
            if len(job.message) > LARGEST_INLINE:
                job.body = f"body:{uuid.uuid4().hex}"
                try:
                    _put(store, job.body, job.message, patience())
                except StoreUnavailable as error:
                    if not (insist and isinstance(error.__cause__, OutOfMemoryError)):
                        raise
                    # A full Redis must still take accepted work, and takes it only through a script.
                    job.body = None
        yield
    except Exception:
        with contextlib.suppress(StoreUnavailable):
            for name in filter(None, (job.body for job in jobs)):
                store.call("send/unstage", (name,))
        raise


def check_room(store: Store, size: int) -> None:
    """Raises unless Redis has room for this many bytes more. INFO may be forbidden, so it is tried out."""
    pieces = [f"{store.prefix}ballast:{uuid.uuid4().hex}" for _ in range(size // BALLAST_PIECE + 1)]
    if size < BALLAST_PIECE // 4:
        return
    with store.client() as client:
        try:
            for index, key in enumerate(pieces):
                client.set(key, b"", ex=60)
                client.setrange(key, min(size - index * BALLAST_PIECE, BALLAST_PIECE), b".")
            client.set(pieces[0], b"", ex=60)
        finally:
            for key in pieces:
                client.delete(key)


def load(store: Store, inline: bytes, body: str | None, renamed: str | None = None) -> bytes:
    """A job's message. One that a duplicate brought is ``renamed`` to the id of the task that survived."""
    packed = read(store, body) if body else inline
    return with_id(Envelope.unpack(packed), renamed).pack() if renamed and packed else packed


def with_id(envelope: Envelope, task_id: str) -> Envelope:
    headers = envelope.headers
    root_id = task_id if headers["root_id"] == headers["id"] else headers["root_id"]
    return envelope._replace(
        headers={**headers, "id": task_id, "root_id": root_id},
        properties={**envelope.properties, "correlation_id": task_id},
    )


def read(store: Store, name: str) -> bytes:
    """Empty if its job has ended meanwhile."""
    with store.client() as client:
        return client.get(store.prefix + name) or b""
