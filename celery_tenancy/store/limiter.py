"""The standalone limiter's request and reply, for any client of redis-py's or valkey-py's kind."""

from __future__ import annotations

from typing import Any

import redis

from ..model.errors import InvalidTask, StoreUnavailable
from ..model.limits import Decision
from ..model.rates import Rate
from .cluster import ABSENT_KEY
from .connection import Store, pack
from .policy import stored
from .retries import script_failure
from .scripts import script

SCRIPT = "send/acquire"
#: A pool that allows this many connections has no limit to speak of.
UNLIMITED = 10_000


def _lacks_script(error: Exception) -> bool:
    """Each client library has a class of its own for this."""
    if failure := script_failure(SCRIPT, error):
        raise failure from error
    return type(error).__name__ == "NoScriptError"


class LimiterCall:
    def __init__(self, prefix: str, name: str, rate: Rate) -> None:
        self._prefix, self._name, self._rate = prefix, name, stored(rate)
        self._first_use = True

    def _request(self, action: str, group: str | None, cost: float) -> tuple[Any, ...]:
        return self._name, group or False, self._rate, cost, action, self._first_use

    def _words(self, request: object) -> tuple[Any, ...]:
        return 2, f"{self._prefix}meta", self._prefix + ABSENT_KEY, pack(request), pack(False)

    def ask(self, client: Any, action: str, group: str | None, cost: float) -> Decision:
        request = self._request(action, group, cost)
        if isinstance(client, redis.Redis):
            try:
                return self._decision(self._store(client.connection_pool).run(SCRIPT, request))
            except StoreUnavailable as error:
                raise error.__cause__ or error from None
        try:
            reply = client.evalsha(script(SCRIPT).digest, *self._words(request))
        except Exception as error:
            if not _lacks_script(error):
                raise
            reply = client.eval(script(SCRIPT).source, *self._words(request))
        return self._decision(reply)

    def _store(self, pool: Any) -> Store:
        """A pool tests its connection at every checkout. So its limiters share a store, which lives as long as it."""
        stores: dict[str, Store] = vars(pool).setdefault("tenancy_stores", {})
        if self._prefix not in stores:
            most = pool.max_connections if pool.max_connections < UNLIMITED else None
            stores.setdefault(self._prefix, Store(pool, self._prefix, False, most))
        return stores[self._prefix]

    async def ask_async(self, client: Any, action: str, group: str | None, cost: float) -> Decision:
        words = self._words(self._request(action, group, cost))
        try:
            reply = await client.evalsha(script(SCRIPT).digest, *words)
        except Exception as error:
            if not _lacks_script(error):
                raise
            reply = await client.eval(script(SCRIPT).source, *words)
        return self._decision(reply)

    def _decision(self, reply: bytes | str) -> Decision:
        self._first_use = False
        acquired, remaining, retry_after, reset_in = map(float, reply.split())
        if retry_after < 0:
            raise InvalidTask(f"Limit {self._name!r}: the cost can never fit in the limit that is in force.")
        left = int(remaining) if remaining.is_integer() else remaining
        return Decision(acquired == 1, left, retry_after / 1000, reset_in / 1000)
