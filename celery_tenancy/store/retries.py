"""Which of Redis's errors will pass, and waiting them out."""

from __future__ import annotations

import logging
import queue
import re
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from celery.utils.functional import noop
from kombu.exceptions import OperationalError
from redis import exceptions

from ..model.errors import FormatError, ScriptError, TenancyError
from .cluster import Primary, is_redirect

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


def _will_pass(error: BaseException) -> bool:
    # Too few replicas, a failed save, and another client's slow script.
    return isinstance(error, OUTAGES) or str(error).startswith(("NOREPLICAS", "MISCONF", "BUSY")) or is_redirect(error)


def script_failure(name: str, error: BaseException) -> TenancyError | None:
    """The error that a script itself caused, as opposed to the state of its server."""
    if type(error).__name__ != "ResponseError" or _will_pass(error):
        return None
    if newer := re.search(r"TENANCYFORMAT (.*?)(?: script: (?:\w+, )?on @.*)?$", str(error)):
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
