"""One task at a time for a key: ``Unique``, ``Debounce`` and ``Ordered``."""

from __future__ import annotations

import hashlib
from typing import Any

from kombu.utils import json
from kombu.utils.functional import maybe_list

from .errors import ConfigurationError
from .limits import Source, limit_name, sources
from .text import Duration, choose
from .text import seconds as parse_seconds

By = Source | tuple[Source, ...] | None


class KeyRule:
    """What the three have in common. ``by`` is as for limits, and a key never crosses tenants."""

    #: The task option that takes it.
    option: str
    #: Tasks that share a name share their keys.
    name: str | None = None
    #: Whether the key is all of the arguments, where ``by`` names none.
    by_arguments = True

    def __init__(self, by: By) -> None:
        self.by = sources(by)

    def terms(self, *, may_merge: bool) -> dict[str, Any]:
        """As ``lib/keys.lua`` reads them."""
        return {"kind": self.option}


class Unique(KeyRule):
    """At most one task with the key waits, and no two run together.

    With ``until="end"``, a send while one runs or retries is a duplicate too. ``keep="last"`` gives the waiting task
    the newest arguments.
    """

    option = "unique"

    def __init__(self, by: By = None, until: str = "start", keep: str = "first") -> None:
        super().__init__(by)
        self.until = choose("Unique: until", until, ("start", "end"))
        self.keep = choose("Unique: keep", keep, ("first", "last"))

    def terms(self, *, may_merge: bool) -> dict[str, Any]:
        merging = {"merges": self.until, "keeps_last": self.keep == "last"} if may_merge else {}
        return {"kind": self.option, **merging}


class Debounce(KeyRule):
    """Starts with the newest arguments, once no send has come for ``seconds`` or ``max_wait`` after the first."""

    option = "debounce"

    def __init__(self, seconds: Duration | str, by: By = None, max_wait: Duration | str | None = None) -> None:
        super().__init__(by)
        self.seconds = parse_seconds("Debounce: seconds", seconds, least=0.001)
        self.max_wait = 10 * self.seconds if max_wait is None else parse_seconds("Debounce: max_wait", max_wait)
        if self.max_wait < self.seconds:
            raise ConfigurationError(
                f"Debounce: max_wait ({self.max_wait:g} s) must be at least the delay ({self.seconds:g} s)."
            )

    def terms(self, *, may_merge: bool) -> dict[str, Any]:
        merging = {"merges": "start", "keeps_last": True} if may_merge else {}
        return {"kind": self.option, "quiet": self.seconds * 1000, "max_wait": self.max_wait * 1000, **merging}


class Ordered(KeyRule):
    """Tasks with the key run one at a time, in the order sent. Without ``by``, the key is the tenant.

    With ``on_failure="hold"``, a final failure holds its key until it is replayed or discarded.
    """

    option = "ordered"
    by_arguments = False

    def __init__(self, by: By = None, name: str | None = None, on_failure: str = "continue") -> None:
        super().__init__(by)
        self.name = None if name is None else limit_name(name, "Ordered: name")
        self.on_failure = choose("Ordered: on_failure", on_failure, ("continue", "hold"))

    def terms(self, *, may_merge: bool) -> dict[str, Any]:
        return {"kind": self.option, "holds": self.on_failure == "hold"}


def errbacks_mark(errbacks: Any) -> str | None:
    """Sends merge only if they have the same mark, so that no errback is lost. With None, a send never merges."""
    if not errbacks:
        return ""
    try:
        text = json.dumps(maybe_list(errbacks), sort_keys=True)
    except (TypeError, ValueError):
        return None
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def declared_rule(task: str, options: dict[str, object], *, keep_failed: bool) -> KeyRule | None:
    """``options`` has the values of a task's ``unique``, ``debounce`` and ``ordered``."""
    given = {option: rule for option, rule in options.items() if rule is not None}
    if len(given) > 1:
        raise ConfigurationError(f"{task} has both {' and '.join(given)}. A task can have only one of them.")
    for option, rule in given.items():
        if not (isinstance(rule, KeyRule) and rule.option == option):
            raise ConfigurationError(f"{task}: {option} must be {option.title()}(...), not {type(rule).__name__}.")
        if isinstance(rule, Ordered) and rule.on_failure == "hold" and not keep_failed:
            raise ConfigurationError(f"{task}: on_failure='hold' needs keep_failed, so that the task can be replayed.")
        return rule
    return None
