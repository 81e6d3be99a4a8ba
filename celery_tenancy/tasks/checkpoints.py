"""An attempt's checkpoint."""

from __future__ import annotations

import logging
import threading
from typing import Any

from kombu import serialization
from kombu.exceptions import EncodeError, OperationalError

from ..app.extension import extension_of
from ..model.errors import InvalidCheckpoint
from ..store import work
from ..store.messages import Envelope
from ..store.retries import insist
from ..store.work import Grant
from .abort import AbortSignal

logger = logging.getLogger(__name__)

LARGEST_CHECKPOINT = 2**20
_UNREAD: Any = object()


class Checkpoint:
    """Without a grant it is kept only in memory."""

    def __init__(self, task: Any, grant: Grant | None, signal: AbortSignal, earlier: Checkpoint | None = None) -> None:
        self.task, self.grant, self.signal = task, grant, signal
        self._value: Any = earlier._value if earlier else _UNREAD
        self._unsaved: bytes | None = None
        # A save that a cancelled coroutine began may still be under way on another thread.
        self._lock = threading.RLock()

    def save(self, value: object) -> None:
        try:
            content_type, encoding, body = serialization.dumps(value, self.task.serializer)
        except EncodeError as error:
            raise InvalidCheckpoint(
                f"The checkpoint cannot be serialized as {self.task.serializer}: {error}"
            ) from error
        if len(body) > LARGEST_CHECKPOINT:
            raise InvalidCheckpoint(f"The checkpoint is {len(body)} bytes; the limit is {LARGEST_CHECKPOINT} (1 MiB).")
        with self._lock:
            self._value = value
            if self.grant:
                self._store(Envelope({}, {}, content_type, encoding, body).pack())

    def _store(self, packed: bytes) -> None:
        was_saved, self._unsaved = self._unsaved is None, packed
        try:
            self.flush(insist=False)
        except OperationalError as error:
            if was_saved:
                logger.warning("%s goes on, and its checkpoint is saved when Redis is back: %s", self.task.name, error)

    def flush(self, *, insist: bool) -> None:
        with self._lock:
            if self.grant and self._unsaved is not None:
                store = extension_of(self.task.app).store
                answer = work.save_checkpoint(store, self.grant, self._unsaved, insist=insist)
                self._unsaved = None
                if answer != "saved":
                    self.signal.fire(answer)

    def last(self) -> Any:
        if self._value is _UNREAD:
            task, grant = self.task, self.grant
            packed = grant and insist(lambda: work.load_checkpoint(extension_of(task.app).store, grant))
            saved = Envelope.unpack(packed) if packed else None
            self._value = None
            if saved:
                accept = serialization.prepare_accept_content([*task.app.conf.accept_content, task.serializer])
                self._value = serialization.loads(saved.body, saved.content_type, saved.content_encoding, accept)
        return self._value
