"""The standalone limiter's request and reply, for the blocking and the asyncio client alike."""

from __future__ import annotations

from typing import Any

from ..rules.errors import InvalidTask
from ..rules.limits import Decision
from ..rules.rates import Rate
from .link import pack
from .policy import stored
from .scripts import script


class LimiterCall:
    def __init__(self, prefix: str, name: str, rate: Rate) -> None:
        self._meta, self._name, self._rate = f"{prefix}meta".encode(), name, stored(rate)
        self._script = script("acquire")
        self._first_use = True

    def command(self, action: str, group: str | None, cost: float) -> tuple[Any, ...]:
        request = pack((self._name, group or False, self._rate, cost, action, self._first_use))
        return "EVALSHA", self._script.digest, b"1", self._meta, request

    def with_source(self, command: tuple[Any, ...]) -> tuple[Any, ...]:
        return "EVAL", self._script.source, *command[2:]

    def decision(self, reply: bytes | str) -> Decision:
        self._first_use = False
        acquired, remaining, retry_after, reset_in = map(float, reply.split())
        if retry_after < 0:
            raise InvalidTask(f"Limit {self._name!r}: the cost can never fit in the limit that is in force.")
        left = int(remaining) if remaining.is_integer() else remaining
        return Decision(acquired == 1, left, retry_after / 1000, reset_in / 1000)
