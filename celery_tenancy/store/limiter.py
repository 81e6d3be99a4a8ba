"""The standalone limiter's request and reply, for the blocking and the asyncio client alike."""

from __future__ import annotations

from typing import Any

from redis.exceptions import NoScriptError

from ..rules.errors import InvalidTask
from ..rules.limits import Decision
from ..rules.rates import Rate
from .link import pack, read_reply, send_script
from .policy import stored
from .scripts import script


class LimiterCall:
    def __init__(self, prefix: str, name: str, rate: Rate) -> None:
        self._meta, self._name, self._rate = f"{prefix}meta".encode(), name, stored(rate)
        self._first_use = True

    def _words(self, action: str, group: str | None, cost: float) -> tuple[bytes, bytes]:
        return self._meta, pack((self._name, group or False, self._rate, cost, action, self._first_use))

    def ask(self, client: Any, action: str, group: str | None, cost: float) -> Decision:
        pool, words = client.connection_pool, self._words(action, group, cost)
        connection = pool.get_connection()
        try:
            send_script(connection, "acquire", words)
            reply = read_reply(connection, "acquire", words)
        except BaseException:
            # The reply may still be on its way, and the pool's next user must not get it.
            connection.disconnect()
            raise
        finally:
            pool.release(connection)
        return self._decision(reply)

    async def ask_async(self, client: Any, action: str, group: str | None, cost: float) -> Decision:
        lua, words = script("acquire"), self._words(action, group, cost)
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
