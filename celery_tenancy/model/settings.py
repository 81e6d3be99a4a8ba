"""The ``tenancy_*`` settings, checked."""

from __future__ import annotations

import difflib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from kombu.utils.imports import symbol_by_name

from .errors import ConfigurationError
from .rates import Rate, parse_rate
from .text import brief, choose, flag, match, number, plain, seconds, size, whole_number

Parser = Callable[[str, Any], Any]
T = TypeVar("T")

WEIGHTED, _, STRICT = SCHEDULING = ("weighted-fair-queue", "round-robin", "strict-priority")
DEFAULT_KEY_PREFIX = "tenancy"


@dataclass(frozen=True)
class Tier:
    name: str
    weight: float = 1
    concurrency: int | None = None
    rate_limit: Rate | None = None
    enqueue_limit: Rate | None = None
    max_backlog: int | None = None
    queue: str | None = None


@dataclass(frozen=True)
class QueueRules:
    name: str
    concurrency: int | None = None
    rate_limit: Rate | None = None
    max_retries: int | None = None
    retry_delay: float | None = None
    pause_on_error: bool = False


@dataclass(frozen=True)
class Settings:
    tiers: Mapping[str, Tier] = field(default_factory=dict)
    default_tier: str | None = None
    tier_resolver: Callable[[str], object] | None = None
    #: A function or its import path, which is imported only once Django has loaded its models.
    request_tenant: Callable[[Any], object] | str | None = None
    scheduling: str = WEIGHTED
    queues: Mapping[str, QueueRules] = field(default_factory=dict)
    backlog: str | None = None
    redis_url: str | None = field(default=None, repr=False)
    redis_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    key_prefix: str = DEFAULT_KEY_PREFIX
    lease: float = 30
    status_ttl: float = 3600
    status_max: int = 100_000
    max_countdown: float = 30
    failed_ttl: float = 14 * 86400
    failed_bytes: int = 64 * 2**20
    usage_ttl: float = 35 * 86400
    preempt_after: float = 1

    @property
    def has_send_guards(self) -> bool:
        return any(tier.enqueue_limit or tier.max_backlog for tier in self.tiers.values())


def _name(what: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip() or len(value) > 200 or not value.isprintable():
        raise ConfigurationError(f"{what} must be a name of 1 to 200 printable characters, not {brief(value)}.")
    return value.strip()


def key_prefix(what: str, value: object) -> str:
    name = _name(what, value)
    if "{" in name or "}" in name:
        raise ConfigurationError(f"{what} becomes a Redis hash tag, so it cannot hold braces: {name!r}.")
    return name


def _is_unset(value: object) -> bool:
    """An environment variable that is empty reads as ""."""
    return value is None or (isinstance(value, str) and not value.strip())


def _mapping(what: str, value: object) -> Mapping[Any, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ConfigurationError(f"{what} is text that is not JSON: {error}") from None
    if not isinstance(value, Mapping):
        raise ConfigurationError(f"{what} must be a dict, not a {type(value).__name__}.")
    return value


def _redis_url(what: str, value: object) -> str:
    scheme, separator, rest = str(value).strip().partition("://")
    schemes = ("redis", "rediss", "unix", "redis+socket", "sentinel")
    if scheme.lower() not in schemes or not separator:
        raise ConfigurationError(f"{what} must be a URL that starts with one of {', '.join(schemes)}, then ://.")
    return f"{scheme.lower()}://{rest}"


def imported_function(what: str, value: Any) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = symbol_by_name(value.strip()) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(f"{what}: cannot import {brief(value)}: {error}") from error
    if not callable(function):
        raise ConfigurationError(f"{what} must be a function or its import path, not {brief(value)}.")
    return function


def _function_or_path(what: str, value: object) -> object:
    if not (isinstance(value, str) or callable(value)):
        raise ConfigurationError(f"{what} must be a function or its import path, not {brief(value)}.")
    return value.strip() if isinstance(value, str) else value


def parse_fields(what: str, values: object, parsers: Mapping[str, Parser], joiner: str = ": ") -> dict[str, Any]:
    """Each field under its right name. One that is None or empty is None."""
    parsed: dict[str, Any] = {}
    for key, value in _mapping(what, values).items():
        name = choose(what, key, parsers)
        if name in parsed:
            raise ConfigurationError(f"{what}: {name} is given twice.")
        parsed[name] = None if _is_unset(value) else parsers[name](f"{what}{joiner}{name}", value)
    return parsed


def _table(make: Callable[..., T], parsers: Mapping[str, Parser], what: str, value: object) -> dict[str, T]:
    table: dict[str, T] = {}
    for key, values in _mapping(what, value).items():
        name = _name(f"A key of {what}", key)
        fields = parse_fields(f"{what}[{name!r}]", {} if _is_unset(values) else values, parsers)
        table[name] = make(name, **{key: value for key, value in fields.items() if value is not None})
    return table


def _tiers(what: str, value: object) -> dict[str, Tier]:
    tiers = _table(Tier, {**OVERRIDABLE, "queue": _name}, what, value)
    if len({plain(name) for name in tiers}) < len(_mapping(what, value)):
        raise ConfigurationError(f"{what} has two tiers whose names differ only in case or spacing.")
    return tiers


OVERRIDABLE: Mapping[str, Parser] = {
    "weight": partial(number, least=0.01, most=1e6),
    "concurrency": whole_number,
    "rate_limit": parse_rate,
    "enqueue_limit": parse_rate,
    "max_backlog": whole_number,
}
_QUEUE_FIELDS: Mapping[str, Parser] = {
    "concurrency": whole_number,
    "rate_limit": parse_rate,
    "max_retries": partial(whole_number, least=0),
    "retry_delay": seconds,
    "pause_on_error": flag,
}
_SETTINGS: Mapping[str, Parser] = {
    "tenancy_tiers": _tiers,
    "tenancy_default_tier": _name,
    "tenancy_tier_resolver": imported_function,
    "tenancy_request_tenant": _function_or_path,
    "tenancy_scheduling": partial(choose, choices=SCHEDULING),
    "tenancy_queues": partial(_table, QueueRules, _QUEUE_FIELDS),
    "tenancy_backlog": partial(choose, choices=("redis", "broker")),
    "tenancy_redis_url": _redis_url,
    "tenancy_redis_options": _mapping,
    "tenancy_key_prefix": key_prefix,
    "tenancy_lease": partial(seconds, least=0.5),
    "tenancy_status_ttl": partial(seconds, least=0.001),
    "tenancy_status_max": partial(whole_number, least=0),
    "tenancy_max_countdown": partial(seconds, least=0.5),
    "tenancy_failed_ttl": partial(seconds, least=0.001),
    "tenancy_failed_bytes": size,
    "tenancy_usage_ttl": seconds,
    "tenancy_preempt_after": partial(seconds, least=0.05),
}


def is_setting(key: str) -> bool:
    """Whether a configuration key is one of ours, or a misspelling of one."""
    word = plain(key)
    if word.startswith("tenancy"):
        return True
    return word.startswith("t") and bool(difflib.get_close_matches(word, map(plain, _SETTINGS), cutoff=0.88))


def given_settings(namespace: str, keys: Iterable[tuple[str, Mapping[str, Any]]]) -> list[tuple[str, Any]]:
    """Our settings among an app's, without its namespace, in order of precedence."""
    inside, outside = [], []
    for key, mapping in keys:
        if key.lower().startswith(namespace.lower()):
            if is_setting(name := key[len(namespace) :]):
                inside.append((name, mapping[key]))
        # An upper-case name outside the namespace may be another package's, so it is never taken for a misspelling.
        elif is_setting(key) and (key.islower() or match(key, _SETTINGS)):
            outside.append((key, mapping[key]))
    return inside + outside


def parse_settings(given: Iterable[tuple[str, Any]]) -> Settings:
    """``given`` is in order of precedence."""
    values: dict[str, Any] = {}
    for key, value in given:
        values.setdefault(choose("Celery configuration", key, _SETTINGS), value)
    parsed = {
        name.removeprefix("tenancy_"): _SETTINGS[name](name, value)
        for name, value in values.items()
        if not _is_unset(value)
    }
    tiers: Mapping[str, Tier] = parsed.get("tiers", {})
    if "default_tier" in parsed:
        parsed["default_tier"] = choose("tenancy_default_tier", parsed["default_tier"], tiers)
    elif tiers:
        parsed["default_tier"] = min(tiers.values(), key=lambda tier: tier.weight).name
    if "tier_resolver" in parsed and not tiers:
        raise ConfigurationError("tenancy_tier_resolver needs tenancy_tiers to choose from.")
    return Settings(**parsed)


def tier_named(settings: Settings, name: object) -> str | None:
    text = getattr(name, "value", name)
    return text if isinstance(text, str) and text in settings.tiers else match(text, settings.tiers)
