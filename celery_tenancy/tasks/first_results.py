"""Storing a task's first state in one call to Redis. Celery reads the old one, and then writes."""

from __future__ import annotations

import logging
from contextvars import ContextVar
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend, SentinelBackend
from kombu.utils.encoding import ensure_bytes
from redis.exceptions import NoPermissionError, ResponseError

from ..model.errors import ScriptError, StoreUnavailable
from ..store.bodies import LARGEST_INLINE
from ..store.connection import Store
from .attempt import current_attempt

logger = logging.getLogger(__name__)

#: Set while Celery takes it that the task has no state yet.
_is_first: ContextVar[bool] = ContextVar("is_first_result", default=False)


class FirstResults:
    """Whatever the script cannot store goes Celery's own way, which also reports the errors."""

    _is_allowed = True

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._store = Store(backend.client.connection_pool, "", None, backend.max_connections)
        self._store_result, self._get, self._set = backend.store_result, backend.get, backend.set
        backend.store_result, backend.get, backend.set = self.store_result, self.get, self.set

    @classmethod
    def install(cls, backend: Any) -> None:
        if type(backend) in (RedisBackend, SentinelBackend):
            cls(backend)

    def store_result(self, *args: Any, **options: Any) -> Any:
        attempt, request = current_attempt.get(), options.get("request")
        has_state = not (attempt and attempt.task and request) or request.retries or attempt.task.track_started
        token = _is_first.set(self._is_allowed and not has_state)
        try:
            return self._store_result(*args, **options)
        finally:
            _is_first.reset(token)

    def get(self, key: bytes) -> Any:
        return None if _is_first.get() else self._get(key)

    def set(self, key: bytes, value: str | bytes, *args: Any, **options: Any) -> Any:
        if _is_first.get():
            if self._set_if_absent(key, value, options.get("expires")):
                return None
            # The check that Celery meant to make: a success is final.
            if (earlier := self._get(key)) and self._backend.decode(earlier)["status"] == states.SUCCESS:
                return None
        return self._set(key, value, *args, **options)

    def _set_if_absent(self, key: bytes, value: str | bytes, expires: int | None) -> bool:
        if len(value) > LARGEST_INLINE:
            return False
        seconds = (self._backend.expires if expires is None else expires) or 0
        try:
            return bool(self._store.run("results/store", seconds, [ensure_bytes(value)], patience=(), key=key))
        except (StoreUnavailable, ScriptError) as error:
            # Such as an ACL that forbids scripts, or a server before Redis 7.
            if type(error.__cause__) in (ResponseError, NoPermissionError):
                logger.info("From now on results are stored without a script. %s", error)
                self._is_allowed = False
            return False
