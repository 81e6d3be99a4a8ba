"""How an attempt ends. The scripts know each outcome by its class's name, and read its fields by theirs."""

from __future__ import annotations

from dataclasses import dataclass

#: In characters. Of a traceback, the end is kept.
LONGEST_TEXT, LONGEST_TRACEBACK = 2000, 8000


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class Outcome:
    pass


class Completed(Outcome):
    """The task returned, or ignored its message."""


COMPLETED = Completed()


@dataclass(frozen=True)
class Failed(Outcome):
    """Celery has stored the failure."""

    #: The name of the exception's class.
    error: str = "Exception"
    text: str = ""
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException, traceback: str | None = None) -> Failed:
        try:
            text = _storable(str(error)[:LONGEST_TEXT])
        except Exception as problem:
            text = f"(its __str__ raised {type(problem).__name__})"
        return cls(type(error).__name__, text, traceback and _storable(traceback[-LONGEST_TRACEBACK:]))


class Returned(Outcome):
    """Back to the place that it had, with no delivery spent."""


class Unstarted(Outcome):
    """It was claimed ahead, and found no slot in time. It goes back as if it had never been claimed."""


class Requeued(Outcome):
    """It raised ``Reject(requeue=True)``."""


class Died(Outcome):
    """Its process or worker died, which spends a delivery."""


@dataclass(frozen=True)
class Continued(Outcome):
    """Another task was sent under the same id."""

    #: "retried" or "replaced".
    how: str


@dataclass(frozen=True)
class Postponed(Outcome):
    """It raised ``RetryAfter``."""

    milliseconds: float
    limit: str | None


@dataclass(frozen=True)
class Unreadable(Outcome):
    """Its message cannot be unpacked, so only Redis knows the task's id. It becomes an ending that fails."""

    error: str


@dataclass(frozen=True)
class Cancelled(Outcome):
    terminated: bool = False
    signum: int | None = None


@dataclass(frozen=True)
class Refiled(Outcome):
    """The task's limits changed since the send, so the job moves to another lane."""

    #: As ``LaneSpec.describe`` gives it.
    lane: tuple[object, ...]
    costs: list[float]
