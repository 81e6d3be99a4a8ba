"""A store's connections to Redis, and calls of scripts that are safe to resend."""

from __future__ import annotations

import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgpack
import redis
from redis import exceptions

from ..model.errors import StoreUnavailable
from .client import Client
from .cluster import ABSENT_KEY, Primary, is_redirect
from .retries import ONCE_MORE, OUTAGES, REDIRECT_SECONDS, Retries, Turns, script_failure
from .scripts import script

#: How many jobs, lanes or tenants one script is given.
PAGE = 50


def pages(items: Sequence[str]) -> Iterator[Sequence[str]]:
    return (items[start : start + PAGE] for start in range(0, len(items), PAGE))


def pack(value: object) -> bytes:
    return msgpack.packb(value, use_bin_type=False)  # type: ignore[no-any-return]


def unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, unicode_errors="surrogateescape")


class Session:
    """One connection, used by one caller at a time. Its id and serial make a send recognisable."""

    def __init__(self, primary: Primary) -> None:
        self.connection: Any = None
        self.id = uuid.uuid4().hex[:16]
        self.serial = 0
        self._primary, self._connected = primary, False

    def disconnect(self) -> None:
        self._connected = False
        if self.connection:
            self.connection.disconnect()

    def _write(self, *words: bytes) -> None:
        # redis-py's client costs more a call than Redis does, so scripts go straight to its connection.
        parts = [b"$%d\r\n%b\r\n" % (len(word), word) for word in words]
        self.connection.send_packed_command([b"*%d\r\n%b" % (len(parts), b"".join(parts))], False)

    def send(self, name: str, words: Sequence[bytes]) -> None:
        if not self._connected:
            pool = self._primary.find()
            self.connection = pool.connection_class(**pool.connection_kwargs)
            # Only this way of connecting asks Sentinel for the primary.
            self.connection.connect()
            self._connected = True
        self._write(b"EVALSHA", script(name).digest, b"2", *words)

    def read(self, name: str, words: Sequence[bytes]) -> Any:
        try:
            return self.connection.read_response(disable_decoding=True)
        except exceptions.NoScriptError:
            self._write(b"EVAL", script(name).source, b"2", *words)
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
            self._store.primary.doubt()
            return None
        self._sent = True
        return self._session.connection

    def reply(self, patience: Iterable[float] = ONCE_MORE, turns: Turns | None = None) -> Any:
        """Only a caller that has taken one of the ``turns`` has the time to wait for a cluster."""
        session, retries = self._session, None
        try:
            while True:
                try:
                    if not self._sent:
                        session.send(self._name, self._words)
                    return session.read(self._name, self._words)
                except BaseException as error:
                    # Also after a time limit or a signal: the reply may still be on its way.
                    session.disconnect()
                    retries = retries or Retries(self._store.primary, patience, REDIRECT_SECONDS if turns else 0)
                    self._sent, pause = False, retries.pause_after(error)
                    if pause is None:
                        raise
                (turns or time).sleep(pause)
        except exceptions.RedisError as error:
            raise script_failure(self._name, error) or self._store.unavailable(error) from error
        finally:
            self._store.check_in(session)


class Store:
    def __init__(
        self, server: Primary | redis.ConnectionPool, prefix: str, rules: object, most_connections: int | None = None
    ) -> None:
        self.prefix = prefix
        self.primary = server if isinstance(server, Primary) else Primary(server)
        self._client = Client(self.primary, self.turns)
        self._keys, self._rules = (f"{prefix}meta".encode(), f"{prefix}{ABSENT_KEY}".encode()), pack(rules)
        self._most = most_connections
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._idle: list[Session] = []
        self._turns, self._pid = Turns(self._most), os.getpid()

    def turns(self) -> Turns:
        if self._pid != os.getpid():
            self._start_afresh()
        return self._turns

    @property
    def address(self) -> str:
        """Where Redis is, without credentials."""
        pool = self.primary.pool
        options = pool.connection_kwargs
        if "host" in options:
            return f"{options['host']}:{options.get('port', 6379)}"
        return str(options.get("path") or f"Sentinel service {getattr(pool, 'service_name', '')}")

    def unavailable(self, error: Exception) -> StoreUnavailable:
        where = f"Redis at {self.address}"
        if isinstance(error, exceptions.OutOfMemoryError):
            return StoreUnavailable(f"{where} is full: {error}")
        if is_redirect(error) and not self.primary.is_in_cluster:
            return StoreUnavailable(f"{where} is in a cluster, but would not answer CLUSTER SLOTS: {error}")
        if is_redirect(error):
            return StoreUnavailable(f"The cluster of {where} is moving the store's slot, or is down: {error}")
        return StoreUnavailable(f"{'Cannot reach' if isinstance(error, OUTAGES) else 'Cannot use'} {where}: {error}")

    @contextmanager
    def client(self) -> Iterator[Any]:
        """For plain commands, off the hot path."""
        try:
            yield self._client
        except exceptions.RedisError as error:
            self.primary.doubt()
            raise self.unavailable(error) from error

    def check_in(self, session: Session) -> None:
        # One more than the turns, for a worker's own call.
        if len(self._idle) <= (self._most or math.inf):
            self._idle.append(session)
        else:
            session.disconnect()

    def _call(self, name: str, request: object, payloads: Sequence[bytes], key: bytes | None = None) -> Call:
        try:
            session = self._idle.pop()
        except IndexError:
            session = Session(self.primary)
        session.serial += 1
        packed = pack(request(session) if callable(request) else request)
        return Call(self, session, name, (*((key, key) if key else self._keys), packed, self._rules, *payloads))

    def prepare(self, name: str, request: object | Callable[[Session], object], payloads: Sequence[bytes] = ()) -> Call:
        """``request`` may be made from the session. The call takes no turn, as its caller may run a task meanwhile."""
        self.turns()
        return self._call(name, request, payloads)

    def run(
        self,
        name: str,
        request: object,
        payloads: Sequence[bytes] = (),
        patience: Iterable[float] = ONCE_MORE,
        key: bytes | None = None,
    ) -> Any:
        """Runs a script and returns its raw reply. ``key`` is for a script that touches that key alone."""
        turns = self.turns()
        turns.take()
        try:
            return self._call(name, request, payloads, key).reply(patience, turns)
        finally:
            turns.give()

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
