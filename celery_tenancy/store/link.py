"""Calling scripts on Redis, with resends that are safe."""

from __future__ import annotations

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgpack
import redis
from kombu.exceptions import OperationalError
from redis import exceptions

from ..rules.errors import StoreUnavailable
from .scripts import script

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

#: Errors that pass when a server is back, has loaded its data, or has a new primary.
OUTAGES: tuple[type[Exception], ...] = (
    OperationalError,
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.MasterDownError,
)

#: The pauses before each resend. The first one covers a connection that died while idle.
ONCE_MORE = (0.0,)


def endlessly() -> Iterator[float]:
    yield from (0, 0.05, 0.2)
    logger.warning("Redis is away. Trying again until it is back.")
    while True:
        yield 0.5


def key_prefix(name: str, global_prefix: str = "") -> str:
    return f"{global_prefix}{{{name}}}:{FORMAT_VERSION}:"


def pack(value: object) -> bytes:
    return msgpack.packb(value, use_bin_type=False)  # type: ignore[no-any-return]


def unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, unicode_errors="surrogateescape")


class Session:
    """One connection, used by one caller at a time. Its id and serial make a send recognisable."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.id = uuid.uuid4().hex[:16]
        self.serial = 0
        self._connected = False

    def disconnect(self) -> None:
        self._connected = False
        self.connection.disconnect()

    def ask(self, *words: bytes) -> Any:
        # redis-py's client costs more a call than Redis does, so scripts go straight to its connection.
        parts = [b"$%d\r\n%b\r\n" % (len(word), word) for word in words]
        if not self._connected:
            # Only this way of connecting asks Sentinel for the primary.
            self.connection.connect()
            self._connected = True
        self.connection.send_packed_command([b"*%d\r\n%b" % (len(parts), b"".join(parts))], False)
        return self.connection.read_response(disable_decoding=True)


class Link:
    def __init__(self, pool: redis.ConnectionPool, prefix: str, rules: object) -> None:
        self.prefix = prefix
        self._pool = pool
        self._client = redis.Redis(connection_pool=pool)
        self._meta, self._rules = f"{prefix}meta".encode(), pack(rules)
        self._idle: list[Session] = []
        self._pid = os.getpid()

    @property
    def address(self) -> str:
        """Where Redis is, without credentials."""
        options = self._pool.connection_kwargs
        if "host" in options:
            return f"{options['host']}:{options.get('port', 6379)}"
        return str(options.get("path") or f"Sentinel service {getattr(self._pool, 'service_name', '')}")

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        if isinstance(error, exceptions.OutOfMemoryError):
            return StoreUnavailable(f"Redis at {self.address} is full: {error}")
        cannot = "Cannot reach" if isinstance(error, OUTAGES) else "Cannot use"
        return StoreUnavailable(f"{cannot} Redis at {self.address}: {error}")

    @contextmanager
    def client(self) -> Iterator[Any]:
        """For plain commands, off the hot path."""
        try:
            yield self._client
        except exceptions.RedisError as error:
            raise self._unavailable(error) from error

    def _checkout(self) -> Session:
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        try:
            return self._idle.pop()
        except IndexError:
            return Session(self._pool.connection_class(**self._pool.connection_kwargs))

    def run(
        self,
        name: str,
        request: object | Callable[[Session], object],
        payloads: Sequence[bytes] = (),
        patience: Iterable[float] = ONCE_MORE,
    ) -> Any:
        """Runs a script and returns its raw reply. ``request`` may be made from the session."""
        session, lua = self._checkout(), script(name)
        session.serial += 1
        words = (b"1", self._meta, pack(request(session) if callable(request) else request), self._rules, *payloads)
        pauses = iter(patience)
        while True:
            try:
                try:
                    reply = session.ask(b"EVALSHA", lua.digest, *words)
                except exceptions.NoScriptError:
                    reply = session.ask(b"EVAL", lua.source, *words)
            except BaseException as error:
                # Also after a time limit or a signal: the reply may still be on its way.
                session.disconnect()
                pause = next(pauses, None) if isinstance(error, OUTAGES) else None
                if pause is not None:
                    time.sleep(pause)
                    continue
                self._idle.append(session)
                if isinstance(error, exceptions.RedisError):
                    raise self._unavailable(error) from error
                raise
            self._idle.append(session)
            return reply

    def call(
        self, name: str, request: object, payloads: Sequence[bytes] = (), patience: Iterable[float] = ONCE_MORE
    ) -> Any:
        """Runs a script whose reply is one packed value."""
        return unpack(self.run(name, request, payloads, patience))

    def records(self, name: str, match: str = "*") -> dict[str, Any]:
        """The records of one hash, read in pages."""
        with self.client() as client:
            rows = client.hscan_iter(self.prefix + name, match=match, count=1000)
            return {key.decode(): unpack(packed) for key, packed in rows}

    def members(self, name: str, size: int = 100) -> Iterator[list[str]]:
        """The members of one sorted set, in pages. One may come twice."""
        cursor = None
        while cursor != 0:
            with self.client() as client:
                cursor, rows = client.zscan(self.prefix + name, cursor or 0, count=size)
            if rows:
                yield [member.decode() for member, _ in rows]
