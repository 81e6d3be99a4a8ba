"""A store's connections to Redis, and calls of scripts that are safe to resend."""

from __future__ import annotations

import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgpack
import redis
from kombu.exceptions import OperationalError
from redis import exceptions

from ..model.errors import FormatError, ScriptError, StoreUnavailable, TenancyError
from .scripts import script

logger = logging.getLogger(__name__)

T = TypeVar("T")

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

#: How many jobs, lanes or tenants one script is given.
PAGE = 50


def _will_pass(error: BaseException) -> bool:
    # Too few replicas, a failed save, and another client's slow script.
    return isinstance(error, OUTAGES) or str(error).startswith(("NOREPLICAS", "MISCONF", "BUSY"))


def script_failure(name: str, error: BaseException) -> TenancyError | None:
    """The error that a script itself caused, as opposed to the state of its server."""
    if type(error) is not exceptions.ResponseError or _will_pass(error):
        return None
    if newer := re.search(r"TENANCYFORMAT (.*?)(?: script: \w+, on @.*)?$", str(error)):
        return FormatError(newer[1])
    if "user_script" in str(error) and not re.search(r"ACL failure|executing the script can't", str(error)):
        return ScriptError(f"The script {name!r} failed: {error}")
    return None


def endlessly() -> Iterator[float]:
    yield from (0, 0.05, 0.2)
    logger.warning("Redis is away. Trying again until it is back.")
    while True:
        yield 0.5


def insist(action: Callable[[], T], also: tuple[type[Exception], ...] = ()) -> T:
    """Repeats ``action`` for as long as its server is away."""
    pauses, passing = endlessly(), OUTAGES + also
    while True:
        try:
            return action()
        except passing:
            time.sleep(next(pauses))


def pages(items: Sequence[str]) -> Iterator[Sequence[str]]:
    return (items[start : start + PAGE] for start in range(0, len(items), PAGE))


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

    def _write(self, *words: bytes) -> None:
        # redis-py's client costs more a call than Redis does, so scripts go straight to its connection.
        parts = [b"$%d\r\n%b\r\n" % (len(word), word) for word in words]
        self.connection.send_packed_command([b"*%d\r\n%b" % (len(parts), b"".join(parts))], False)

    def send(self, name: str, words: Sequence[bytes]) -> None:
        if not self._connected:
            # Only this way of connecting asks Sentinel for the primary.
            self.connection.connect()
            self._connected = True
        self._write(b"EVALSHA", script(name).digest, b"1", *words)

    def read(self, name: str, words: Sequence[bytes]) -> Any:
        try:
            return self.connection.read_response(disable_decoding=True)
        except exceptions.NoScriptError:
            self._write(b"EVAL", script(name).source, b"1", *words)
            return self.connection.read_response(disable_decoding=True)


class Call:
    """One call of a script. A caller with other things to do can ``send`` it first, and take its reply later."""

    def __init__(self, store: Store, session: Session, name: str, words: Sequence[bytes]) -> None:
        self._store, self._session, self._name, self._words = store, session, name, words
        self._sent = False

    def send(self) -> Any:
        """Returns the connection on which the reply will come, or None if ``reply`` has to try afresh."""
        try:
            self._session.send(self._name, self._words)
        except exceptions.RedisError:
            self._session.disconnect()
            return None
        self._sent = True
        return self._session.connection

    def reply(self, patience: Iterable[float] = ONCE_MORE) -> Any:
        session, pauses = self._session, iter(patience)
        try:
            while True:
                try:
                    if not self._sent:
                        session.send(self._name, self._words)
                    return session.read(self._name, self._words)
                except BaseException as error:
                    # Also after a time limit or a signal: the reply may still be on its way.
                    session.disconnect()
                    self._sent, pause = False, next(pauses, None) if _will_pass(error) else None
                    if pause is None:
                        raise
                time.sleep(pause)
        except exceptions.RedisError as error:
            raise script_failure(self._name, error) or self._store.unavailable(error) from error
        finally:
            self._store.idle.append(session)


class Store:
    def __init__(self, pool: redis.ConnectionPool, prefix: str, rules: object) -> None:
        self.prefix = prefix
        self._pool = pool
        self._client = redis.Redis(connection_pool=pool)
        self._meta, self._rules = f"{prefix}meta".encode(), pack(rules)
        self.idle: list[Session] = []
        self._pid = os.getpid()

    @property
    def address(self) -> str:
        """Where Redis is, without credentials."""
        options = self._pool.connection_kwargs
        if "host" in options:
            return f"{options['host']}:{options.get('port', 6379)}"
        return str(options.get("path") or f"Sentinel service {getattr(self._pool, 'service_name', '')}")

    def unavailable(self, error: Exception) -> StoreUnavailable:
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
            raise self.unavailable(error) from error

    def _checkout(self) -> Session:
        if self._pid != os.getpid():
            self.idle, self._pid = [], os.getpid()
        try:
            return self.idle.pop()
        except IndexError:
            return Session(self._pool.connection_class(**self._pool.connection_kwargs))

    def prepare(self, name: str, request: object | Callable[[Session], object], payloads: Sequence[bytes] = ()) -> Call:
        """``request`` may be made from the session."""
        session = self._checkout()
        session.serial += 1
        packed = pack(request(session) if callable(request) else request)
        return Call(self, session, name, (self._meta, packed, self._rules, *payloads))

    def run(
        self, name: str, request: object, payloads: Sequence[bytes] = (), patience: Iterable[float] = ONCE_MORE
    ) -> Any:
        """Runs a script and returns its raw reply."""
        return self.prepare(name, request, payloads).reply(patience)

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
