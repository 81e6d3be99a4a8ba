"""Storing results in a Redis that is full of waiting tasks, and so makes room only as they end."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from redis.exceptions import ResponseError

from ..app.extension import extension_of
from ..compat.chords import part_script

logger = logging.getLogger(__name__)

#: In bytes. A result up to this size is stored past ``maxmemory``.
SMALL_RESULT = 64 * 1024
WARNING_SECONDS = 60
_ALLOW_OOM = "#!lua flags=allow-oom\n"
_ONE_WRITE = _ALLOW_OOM + "return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))"

Command = Sequence[Any]


class Overdraft:
    """It applies only where the results share the store's server, whose refusal of new sends bounds it."""

    warned_at = -math.inf

    def __init__(self, backend: Any) -> None:
        # Taken before the client is wrapped, so that a failure here goes back to the caller.
        self._backend, self._pipeline = backend, backend.client.pipeline

    @cached_property
    def _shares_server(self) -> bool:
        with extension_of(self._backend.app).store.client() as client:
            try:
                ours, theirs = (each.info("server").get("run_id") for each in (client, self._backend.client))
            except ResponseError:
                # INFO is forbidden.
                return False
        return bool(ours == theirs)

    def send(self, commands: Sequence[Command], *, any_size: bool) -> Any:
        """Sends them in a form that a full Redis takes, and returns the replies. None if they have to wait."""
        changed = [self._past_limit(*command) for command in commands]
        writes = [old for old, new in zip(commands, changed, strict=True) if new]
        if writes:
            size = sum(len(word) for command in writes for word in command[2:] if isinstance(word, (str, bytes)))
            if not ((any_size or size <= SMALL_RESULT) and self._shares_server):
                return None
            if time.monotonic() > Overdraft.warned_at + WARNING_SECONDS:
                Overdraft.warned_at = time.monotonic()
                logger.warning("Redis is full. New sends are refused, and accepted tasks go on.")
        # Redis 7 refuses any transaction when it is full, even one that only reads.
        with self._pipeline(transaction=False) as pipe:
            for old, new in zip(commands, changed, strict=True):
                pipe.execute_command(*(new or old))
            return pipe.execute()

    def _past_limit(self, name: str, *words: Any) -> Command | None:
        if name in ("SET", "SETEX"):
            return "EVAL", _ONE_WRITE, 1, words[0], name, *words[1:]
        if name == "EVAL":
            return "EVAL", _ALLOW_OOM + words[0], *words[1:]
        if name == "EVALSHA" and (script := part_script(self._backend)) and script.sha == words[0]:
            return "EVAL", _ALLOW_OOM + script.script, *words[1:]
        return None
