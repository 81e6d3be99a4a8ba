"""The limiter of tasks, for use anywhere: with or without Celery, blocking or with asyncio."""

from __future__ import annotations

import asyncio
import inspect
import math
import time
from typing import Any

from ..model import settings
from ..model.errors import ConfigurationError
from ..model.limits import MOST_COST, Decision, checked_cost, group_key, limit_name
from ..model.rates import RateText, parse_rate
from ..model.text import Duration, number, seconds
from ..store import keys
from ..store.limiter import LimiterCall

#: ``wait`` looks again at least this often, since a limit can be raised or reset.
LONGEST_SLEEP = 1.0


class _Limiter:
    def __init__(
        self,
        client: Any,
        rate: RateText,
        *,
        name: str | None = None,
        algorithm: str = "sliding",
        burst: float | None = None,
        key_prefix: str = settings.DEFAULT_KEY_PREFIX,
        global_keyprefix: str = "",
    ) -> None:
        command = getattr(client, "execute_command", None)
        if command is None or inspect.iscoroutinefunction(command) != isinstance(self, AsyncRateLimiter):
            raise ConfigurationError(
                "RateLimiter takes a blocking Redis or Valkey client, and AsyncRateLimiter one for asyncio."
                f" This is a {type(client).__module__}.{type(client).__name__}."
            )
        self._client = client
        self.rate = parse_rate(type(self).__name__, rate, algorithm, burst)
        self.name = f"{self.rate} {self.rate.algorithm}" if name is None else limit_name(name)
        self._what = f"Limit {self.name!r}"
        prefix = keys.key_prefix(settings.key_prefix("key_prefix", key_prefix), global_keyprefix)
        self._call = LimiterCall(prefix, self.name, self.rate)

    def _checked(self, action: str, key: object, cost: float) -> tuple[str | None, float]:
        group = None if key is _ONE_GROUP else group_key(self._what, key)
        if action == "adjust":
            return group, number(f"{self._what}: the amount", cost, -MOST_COST, MOST_COST)
        return group, 1 if cost == 1 else checked_cost(self._what, cost)

    @staticmethod
    def _deadline(timeout: Duration | None) -> float:
        return math.inf if timeout is None else time.monotonic() + seconds("timeout", timeout)

    @staticmethod
    def _pause(decision: Decision, deadline: float) -> float | None:
        """How long ``wait`` sleeps before it tries again; None if it is done."""
        left = deadline - time.monotonic()
        return None if decision.acquired or left <= 0 else min(decision.retry_after, left, LONGEST_SLEEP)


#: With no key, the limiter spends the budget of a limit that has no ``by``.
_ONE_GROUP: Any = object()


class RateLimiter(_Limiter):
    """Applies a rate limit outside tasks, with a separate budget for each ``key``.

    ``client`` is a blocking client of Redis or Valkey. Limiters and tasks with the same ``name`` share a budget.
    """

    def _ask(self, action: str, key: object, cost: float) -> Decision:
        return self._call.ask(self._client, action, *self._checked(action, key, cost))

    def acquire(self, key: object = _ONE_GROUP, cost: float = 1) -> Decision:
        """Spends ``cost`` if every window has room for it, and else nothing."""
        return self._ask("acquire", key, cost)

    def check(self, key: object = _ONE_GROUP, cost: float = 1) -> Decision:
        """Says whether ``acquire`` would succeed, and spends nothing. ``remaining`` is what is left now."""
        return self._ask("check", key, cost)

    def wait(self, key: object = _ONE_GROUP, cost: float = 1, timeout: Duration | None = None) -> Decision:
        """Blocks until ``cost`` is acquired or the time is up."""
        deadline = self._deadline(timeout)
        while (pause := self._pause(decision := self.acquire(key, cost), deadline)) is not None:
            time.sleep(pause)
        return decision

    def adjust(self, key: object = _ONE_GROUP, amount: float = 0) -> Decision:
        """Charges ``amount`` whether or not it fits, as a debt. A negative one is a refund."""
        return self._ask("adjust", key, amount)

    def reset(self, key: object = _ONE_GROUP) -> None:
        """Forgets what ``key`` has spent."""
        self._ask("reset", key, 0)


class AsyncRateLimiter(_Limiter):
    """``RateLimiter`` for a client from ``redis.asyncio`` or ``valkey.asyncio``."""

    async def _ask(self, action: str, key: object, cost: float) -> Decision:
        return await self._call.ask_async(self._client, action, *self._checked(action, key, cost))

    async def acquire(self, key: object = _ONE_GROUP, cost: float = 1) -> Decision:
        return await self._ask("acquire", key, cost)

    async def check(self, key: object = _ONE_GROUP, cost: float = 1) -> Decision:
        return await self._ask("check", key, cost)

    async def wait(self, key: object = _ONE_GROUP, cost: float = 1, timeout: Duration | None = None) -> Decision:
        deadline = self._deadline(timeout)
        while (pause := self._pause(decision := await self.acquire(key, cost), deadline)) is not None:
            await asyncio.sleep(pause)
        return decision

    async def adjust(self, key: object = _ONE_GROUP, amount: float = 0) -> Decision:
        return await self._ask("adjust", key, amount)

    async def reset(self, key: object = _ONE_GROUP) -> None:
        await self._ask("reset", key, 0)
