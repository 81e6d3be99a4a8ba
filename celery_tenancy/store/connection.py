"""A store's connections to Redis, and calls of scripts that are safe to resend."""

from __future__ import annotations

import logging
import math
import os
import queue
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import msgpack
import redis
from celery.utils.functional import noop
from kombu.exceptions import OperationalError
from redis import exceptions

from ..model.errors import FormatError, ScriptError, StoreUnavailable, TenancyError
from .cluster import ABSENT_KEY, Primary, is_redirect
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

#: How long a caller waits for a cluster to finish moving the store's slot, or to elect its primary.
REDIRECT_SECONDS = 30

#: How many jobs, lanes or tenants one script is given.
PAGE = 50


def _will_pass(error: BaseException) -> bool:
    # Too few replicas, a failed save, and another client's slow script.
    return isinstance(error, OUTAGES) or str(error).startswith(("NOREPLICAS", "MISCONF", "BUSY")) or is_redirect(error)


def script_failure(name: str, error: BaseException) -> TenancyError | None:
    """The error that a script itself caused, as opposed to the state of its server."""
    if type(error).__name__ != "ResponseError" or _will_pass(error):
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


class Turns:
    """Lets at most so many callers use a connection at once. The others wait, as they do for Celery's own pool."""

    def __init__(self, most: int | None) -> None:
        self.take: Callable[[], object] = noop
        self.give: Callable[[], object] = noop
        if most:
            free: queue.SimpleQueue[None] = queue.SimpleQueue()
            self.take, self.give = free.get, partial(free.put, None)
            for _ in range(most):
                self.give()

    def sleep(self, seconds: float) -> None:
        """One who waits out an outage must not hold up those who would give up."""
        self.give()
        try:
            time.sleep(seconds)
        finally:
            self.take()


class Retries:
    """Decides whether a command that failed is sent again, and when."""

    def __init__(self, primary: Primary, patience: Iterable[float], redirect_seconds: float) -> None:
        self._primary, self._pauses = primary, iter(patience)
        self._redirect_pause, self._redirects_until = 0.0, time.monotonic() + redirect_seconds

    def pause_after(self, error: BaseException) -> float | None:
        if not _will_pass(error):
            return None
        self._primary.doubt()
        if self._primary.is_in_cluster and is_redirect(error) and time.monotonic() < self._redirects_until:
            pause, self._redirect_pause = self._redirect_pause, min(self._redirect_pause * 2 or 0.01, 0.25)
            return pause
        return next(self._pauses, None)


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


class _Client(redis.Redis):
    """A client whose commands and pipelines take turns, and follow the store's slot."""

    def __init__(self, store: Store) -> None:
        super().__init__(connection_pool=store.primary.pool)
        self._store = store

    def _following(self, command: Callable[[], T]) -> T:
        primary, turns = self._store.primary, self._store.turns()
        retries = Retries(primary, ONCE_MORE if primary.is_in_cluster else (), REDIRECT_SECONDS)
        turns.take()
        try:
            while True:
                try:
                    self.connection_pool = primary.find()
                    return command()
                except exceptions.RedisError as error:
                    if (pause := retries.pause_after(error)) is None:
                        raise
                turns.sleep(pause)
        finally:
            turns.give()

    def execute_command(self, *args: Any, **options: Any) -> Any:
        return self._following(partial(super().execute_command, *args, **options))

    def pipeline(self, *args: Any, **options: Any) -> Any:
        pipeline: Any = super().pipeline(*args, **options)

        def execute(commands: list[Any], **options: Any) -> Any:
            # A pipeline forgets its commands when it fails.
            pipeline.command_stack, pipeline.connection_pool = list(commands), self.connection_pool
            return type(pipeline).execute(pipeline, **options)

        pipeline.execute = lambda **options: self._following(partial(execute, pipeline.command_stack, **options))
        return pipeline

    def pubsub(self, **options: Any) -> Any:
        primary = self._store.primary
        pool = self.connection_pool = primary.find()
        subscription: Any = super().pubsub(**options)

        def get_message(**options: Any) -> Any:
            # Any node relays a notice, but a script learns that it was heard only if that was on its own.
            if primary.pool is not pool:
                raise exceptions.ConnectionError("The store has moved to another node.")
            return type(subscription).get_message(subscription, **options)

        subscription.get_message = get_message
        return subscription


class Store:
    def __init__(
        self, server: Primary | redis.ConnectionPool, prefix: str, rules: object, most_connections: int | None = None
    ) -> None:
        self.prefix = prefix
        self.primary = server if isinstance(server, Primary) else Primary(server)
        self._client = _Client(self)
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

    def _call(self, name: str, request: object, payloads: Sequence[bytes]) -> Call:
        try:
            session = self._idle.pop()
        except IndexError:
            session = Session(self.primary)
        session.serial += 1
        packed = pack(request(session) if callable(request) else request)
        return Call(self, session, name, (*self._keys, packed, self._rules, *payloads))

    def prepare(self, name: str, request: object | Callable[[Session], object], payloads: Sequence[bytes] = ()) -> Call:
        """``request`` may be made from the session. The call takes no turn, as its caller may run a task meanwhile."""
        self.turns()
        return self._call(name, request, payloads)

    def run(
        self, name: str, request: object, payloads: Sequence[bytes] = (), patience: Iterable[float] = ONCE_MORE
    ) -> Any:
        """Runs a script and returns its raw reply."""
        turns = self.turns()
        turns.take()
        try:
            return self._call(name, request, payloads).reply(patience, turns)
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
