"""Makes a chord count a member once, though it finishes twice or its report is resent.

This leans on private parts of Celery's result backends, which ``tests/worker/test_results.py`` exercises.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.backends.redis import RedisBackend
from kombu.utils.encoding import bytes_to_str

from . import private

# It replaces a transaction of Celery 5.6, and answers as that does. The set of members is the one that 5.7 keeps.
_ADD_ONCE = """
local results, added, size, members = unpack(KEYS)
local member, expires, command = ARGV[1], tonumber(ARGV[2]), ARGV[3]
if redis.call('SADD', members, member) == 1 then redis.call(command, results, unpack(ARGV, 4)) end
for _, key in ipairs(expires > 0 and KEYS or {}) do redis.call('EXPIRE', key, expires) end
local count = redis.call(command == 'ZADD' and 'ZCARD' or 'LLEN', results)
return { 1, count, redis.call('GET', added), redis.call('GET', size) }
"""


class _AlreadyJoined(BaseException):
    """Not an ``Exception``, on which Celery would fail the chord."""


def count_members_once(backend: Any) -> None:
    if part_script(backend):
        _wait_out_claims(backend)
    elif isinstance(backend, RedisBackend):
        _add_once(backend)
    elif getattr(backend, "implements_incr", False):
        _increment_once(backend)


def part_script(backend: Any) -> Any:
    """The script with which Celery 5.7 records a member on Redis."""
    script = getattr(backend, "_chord_part_return_script", None)
    return getattr(script, "original", script)


def _member(request: Any) -> str:
    return f"{request.id}:{'+inf' if request.group_index is None else request.group_index}"


def _wait_out_claims(backend: Any) -> None:
    """The last member claims the callback for a few seconds. A repeat would leave it to a claimant that has died."""
    script = part_script(backend)

    def part_return(keys: list[bytes], args: list[Any], client: Any) -> list[Any]:
        while True:
            returned, added, size, claimed = script(keys=keys, args=args, client=client)
            if claimed or not size or returned != int(size) + int(added or 0):
                return [returned, added, size, claimed]
            # After a resend, the claim is its own.
            if bytes_to_str(client.get(keys[-1])) == args[-1]:
                return [returned, added, size, True]
            time.sleep(0.1)

    vars(part_return)["original"] = script
    backend._chord_part_return_script = part_return


def _add_once(backend: Any) -> None:
    """Celery 5.6 tells members apart by their values. This needs ``recover_commands`` on the backend's client."""
    client, part_return = backend.client, backend.on_chord_part_return

    def execute(request: Any, pipe: Any, original: Callable[[], Any]) -> Any:
        keys = [backend.get_key_for_group(request.group, suffix) for suffix in (".j", ".t", ".s", ".d")]
        command, key, *values = pipe.command_stack[0][0]
        if key != keys[0]:
            return original()
        if command in ("ZADD", "RPUSH"):
            return client.eval(_ADD_ONCE, 4, *keys, _member(request), backend.expires or 0, command, *values)
        if command == "DEL":
            pipe.delete(keys[-1])
        replies = original()
        if replies == [[]]:
            raise _AlreadyJoined
        return replies

    def on_chord_part_return(request: Any, *args: Any, **options: Any) -> None:
        token = private.pipeline_hook.set(partial(execute, request))
        try:
            with contextlib.suppress(_AlreadyJoined):
                part_return(request, *args, **options)
        finally:
            private.pipeline_hook.reset(token)

    backend.on_chord_part_return = on_chord_part_return


def _increment_once(backend: Any) -> None:
    """Memcached and its like only count returns, so a repeat would join the chord early, and fail it."""
    part_return = backend.on_chord_part_return

    def on_chord_part_return(request: Any, *args: Any, **options: Any) -> None:
        key = request.group and backend.get_key_for_chord(request.group, f".{_member(request)}")
        if key and not backend.get(key):
            part_return(request, *args, **options)
            backend.set(key, "1")

    backend.on_chord_part_return = on_chord_part_return
