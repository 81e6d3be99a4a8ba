"""The standalone limiter's request and reply, for the blocking and the asyncio client alike."""

from __future__ import annotations

from typing import Any

from redis.exceptions import NoScriptError

from ..model.errors import InvalidTask, StoreUnavailable
from ..model.limits import Decision
from ..model.rates import Rate
from .connection import Store, pack
from .policy import stored
from .scripts import script


class LimiterCall:
    def __init__(self, prefix: str, name: str, rate: Rate) -> None:
        self._prefix, self._name, self._rate = prefix, name, stored(rate)
        self._first_use = True

    def _request(self, action: str, group: str | None, cost: float) -> tuple[Any, ...]:
        return self._name, group or False, self._rate, cost, action, self._first_use

    def ask(self, client: Any, action: str, group: str | None, cost: float) -> Decision:
        try:
            return self._decision(
                self._store(client.connection_pool).run("send/acquire", self._request(action, group, cost))
            )
        except StoreUnavailable as error:
            raise error.__cause__ or error from None

    def _store(self, pool: Any) -> Store:
        """A pool tests its connection at every checkout. So its limiters share a store, which lives as long as it."""
        stores: dict[str, Store] = vars(pool).setdefault("tenancy_stores", {})
        return stores.get(self._prefix) or stores.setdefault(self._prefix, Store(pool, self._prefix, False))

    async def ask_async(self, client: Any, action: str, group: str | None, cost: float) -> Decision:
        lua, words = script("send/acquire"), (f"{self._prefix}meta", pack(self._request(action, group, cost)))
        try:
            return self._decision(await client.evalsha(lua.digest, 1, *words))
        except NoScriptError:
            return self._decision(await client.eval(lua.source, 1, *words))

    def _decision(self, reply: bytes | str) -> Decision:
        self._first_use = False
        acquired, remaining, retry_after, reset_in = map(float, reply.split())
        if retry_after < 0:
            raise InvalidTask(f"Limit {self._name!r}: the cost can never fit in the limit that is in force.")
        left = int(remaining) if remaining.is_integer() else remaining
        return Decision(acquired == 1, left, retry_after / 1000, reset_in / 1000)
