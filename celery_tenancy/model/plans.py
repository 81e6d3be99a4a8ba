"""A task's plan: how its arguments give a tenant, groups and costs."""

from __future__ import annotations

import base64
import hashlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kombu.utils import json

from .errors import ConfigurationError, InvalidTask, InvalidTenant
from .keys import KeyRule, Ordered, errbacks_mark
from .limits import Limit, RateLimit, Source, checked_cost, group_key
from .rates import Rate
from .tenants import tenant_id
from .text import brief, suggestion

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _label(source: Source) -> str:
    return source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)


class Reader:
    """Reads one value from a call: an argument by its name, or what a function makes of them all."""

    def __init__(self, what: str, source: object, signature: inspect.Signature) -> None:
        self.what, self.signature = what, signature
        if not (isinstance(source, str) or callable(source)):
            raise ConfigurationError(f"{what} must be an argument's name or a function, not {brief(source)}.")
        self.source: Source = source
        self.position: int | None = None
        self.default: object = None
        self.may_be_none = True
        if isinstance(source, str):
            self._locate(source)

    def _locate(self, name: str) -> None:
        parameters = self.signature.parameters.values()
        named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
        if name in named:
            parameter = named[name]
            self.position = list(named).index(name) if parameter.kind in _POSITIONAL else None
            self.default = None if parameter.default is parameter.empty else parameter.default
            self.may_be_none = parameter.default is None
        elif not any(each.kind is each.VAR_KEYWORD for each in parameters):
            raise ConfigurationError(f"{self.what} is {name!r}, which names no argument. {suggestion(name, named)}")

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        if isinstance(self.source, str):
            if self.position is not None and self.position < len(args):
                return args[self.position]
            return kwargs.get(self.source, self.default)
        try:
            try:
                return self.source(*args, **kwargs)
            except TypeError:
                # The function may name its parameters differently, or count on the task's defaults.
                bound = self.signature.bind(*args, **kwargs)
                bound.apply_defaults()
                return self.source(*bound.args, **bound.kwargs)
        except Exception as error:
            raise InvalidTask(f"{self.what}: {_label(self.source)} raised {brief(error)}.") from error


@dataclass(frozen=True)
class Use:
    """One limit as one task uses it. A reader of None stands for the tenant."""

    limit: Limit
    name: str
    by: tuple[Reader | None, ...]
    cost: Reader | None


class Plan:
    #: The worker's ``--time-limit`` and ``--soft-time-limit``.
    pool_limits: tuple[float | None, float | None] = (None, None)
    #: Whether this process's last send of the task was a duplicate, and so the next may well be.
    had_duplicate = False
    #: This process's latest send of the task that others may follow; see ``sending/precedents.py``.
    precedent: Any = None

    def __init__(
        self,
        task: str,
        signature: inspect.Signature,
        *,
        tenant_key: object,
        limits: object,
        rate: Rate | None,
        has_tenant: bool,
        is_async: bool = False,
        key_rule: KeyRule | None = None,
        preemptible: bool = False,
        keep_failed: bool = True,
    ) -> None:
        self.key_rule, self.preemptible, self.keep_failed = key_rule, preemptible, keep_failed
        self.task, self.signature, self.has_tenant, self.is_async = task, signature, has_tenant, is_async
        #: Celery's own ``rate_limit``.
        self.rate = rate
        self.tenant_reader = None if tenant_key is None else Reader(f"{task}: tenant_key", tenant_key, signature)
        declared = [limits] if isinstance(limits, Limit) else limits or []
        if not isinstance(declared, (list, tuple)) or not all(isinstance(limit, Limit) for limit in declared):
            raise ConfigurationError(
                f"{task}: limits must be a list of RateLimit and ConcurrencyLimit, not {limits!r}."
            )
        self.uses: list[Use] = []
        for limit in declared:
            self.uses.append(self._use(limit))
        # In the order of their names, so that reordering the limits leaves waiting tasks as they are.
        by_name = sorted(self.uses, key=lambda use: use.name)
        self.grouped = [use for use in by_name if use.by]
        self.priced = [use for use in by_name if use.cost]
        self.shape = self._shape()
        self._is_positional = all(each.kind in _POSITIONAL for each in signature.parameters.values())
        self._key_readers = self._readers(f"{task}: {key_rule.option}", key_rule.by) if key_rule else ()

    def _readers(self, what: str, by: Sequence[Source]) -> tuple[Reader | None, ...]:
        by_tenant = "tenant" not in self.signature.parameters
        return tuple(
            None if source == "tenant" and by_tenant else Reader(f"{what}: by", source, self.signature) for source in by
        )

    def _use(self, limit: Limit) -> Use:
        taken = {use.name for use in self.uses}
        if limit.name in taken:
            raise ConfigurationError(f"{self.task}: the limit {limit.name!r} is listed twice.")
        kind = "rate" if isinstance(limit, RateLimit) else "concurrency"
        name = limit.name or f"{self.task}:{kind}" + "".join(f"/{_label(source)}" for source in limit.by)
        while name in taken:
            name += "+"
        what = f"{self.task}: limit {name!r}"
        cost = None if isinstance(limit.cost, (int, float)) else Reader(f"{what}: cost", limit.cost, self.signature)
        return Use(limit, name, self._readers(what, limit.by), cost)

    def _shape(self) -> str | None:
        """Changes whenever the groups and costs that were read at a send stop meaning the same."""
        parts = [(use.name, [_label(source) for source in use.limit.by]) for use in self.grouped]
        parts += [(use.name, ["cost", _label(use.cost.source)]) for use in self.priced if use.cost]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:8] if parts else None

    def tenant(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], named: str | None, inherited: str | None
    ) -> str | None:
        reader = self.tenant_reader
        if reader is None:
            return named or inherited
        value = reader(args, kwargs)
        if value is None and (named or inherited or reader.may_be_none):
            return named or inherited
        keyed = tenant_id(value, f"{reader.what} {_label(reader.source)!r}")
        if named and named != keyed:
            raise InvalidTenant(f"{self.task}: the call names tenant {named!r}, but tenant_key gives {keyed!r}.")
        return keyed

    def groups(self, args: Sequence[Any], kwargs: Mapping[str, Any], tenant: str | None) -> tuple[str, ...]:
        return tuple(
            group_key(
                f"{self.task}: limit {use.name!r} by {', '.join(map(_label, use.limit.by))}",
                [reader(args, kwargs) if reader else tenant for reader in use.by],
            )
            for use in self.grouped
        )

    def costs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[float]:
        return [
            checked_cost(use.cost.what, use.cost(args, kwargs), use.limit.allowance)
            for use in self.priced
            if use.cost and isinstance(use.limit, RateLimit)
        ]

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        names = self.signature.parameters
        if self._is_positional and not kwargs and len(args) == len(names):
            return dict(zip(names, args, strict=True))
        call = self.signature.bind(*args, **kwargs)
        call.apply_defaults()
        return call.arguments

    def key(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], tenant: str, *, may_merge: bool, errbacks: Any = None
    ) -> dict[str, Any] | None:
        """A call's key, as ``lib/keys.lua`` reads it."""
        rule = self.key_rule
        if rule is None:
            return None
        parts: object = [group_key(reader.what, reader(args, kwargs)) for reader in self._key_readers if reader]
        try:
            if rule.by_arguments and not rule.by:
                parts = self._by_name(args, kwargs)
            text = json.dumps([rule.name or [self.task], tenant, parts], sort_keys=True)
        except (TypeError, ValueError) as error:
            raise InvalidTask(
                f"{self.task}: {rule.option} cannot make a key of these arguments ({error}). Name some with by=."
            ) from None
        digest = hashlib.blake2b(text.encode(), digest_size=15).digest()
        mark = errbacks_mark(errbacks) if may_merge and not isinstance(rule, Ordered) else None
        return {
            "id": base64.urlsafe_b64encode(digest).decode() + (mark or ""),
            **rule.terms(may_merge=mark is not None),
        }

    def require_redis_backlog(self) -> None:
        if option := self.key_rule.option if self.key_rule else self.preemptible and "preemptible":
            raise ConfigurationError(f'{self.task}: {option} needs tenancy_backlog = "redis".')

    def use_of(self, limit: Limit | str, verb: str) -> Use:
        wanted = limit if isinstance(limit, str) else limit.name
        for use in self.uses:
            if use.limit is limit or use.name == wanted:
                return use
        raise InvalidTask(f"{self.task} {verb} for {limit!r}, which is not among its limits.")
