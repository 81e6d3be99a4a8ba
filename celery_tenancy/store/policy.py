"""Settings and limits in the form that the scripts read."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..model.errors import ConfigurationError
from ..model.plans import Plan
from ..model.rates import Rate, Window
from ..model.settings import Settings
from .connection import pack


def stored(value: object) -> Any:
    if not isinstance(value, Rate):
        return value
    periods = [(window.limit, round(window.seconds * 1000, 3), window.is_month) for window in value.windows]
    # A window's state goes by its algorithm and period, so it outlasts a change of its limit.
    windows = [
        (limit, period, "month" if is_month else f"{value.algorithm}{period:.0f}")
        for limit, period, is_month in periods
    ]
    rate = {"algorithm": value.algorithm, "windows": windows}
    return {**rate, "burst": value.burst} if value.algorithm == "smooth" else rate


def loaded_rate(rate: Mapping[str, Any]) -> Rate:
    windows = tuple(Window(int(limit), period / 1000, name == "month") for limit, period, name in rate["windows"])
    return Rate(windows, rate["algorithm"], rate.get("burst", 1))


def stored_allowance(allowance: Rate | int) -> dict[str, Any]:
    return {"rate": stored(allowance)} if isinstance(allowance, Rate) else {"cap": allowance}


def loaded_allowance(record: Mapping[str, Any]) -> Rate | int:
    return loaded_rate(record["rate"]) if "rate" in record else int(record["cap"])


def _record(**fields: object) -> dict[str, Any]:
    return {name: stored(value) for name, value in fields.items() if value is not None}


class Rules(NamedTuple):
    """The settings that every script is given. Some are packed by themselves, for only some scripts to unpack."""

    digest: str
    scheduling: str
    default_tier: str | bool
    has_resolver: bool
    preempt_after: float
    retention: bytes
    tiers: dict[str, bytes]


def rules_of(settings: Settings) -> Rules:
    ttl, failed_ttl, usage_ttl = (
        round(each * 1000) for each in (settings.status_ttl, settings.failed_ttl, settings.usage_ttl)
    )
    rules = Rules(
        digest="",
        scheduling=settings.scheduling,
        default_tier=settings.default_tier or False,
        has_resolver=settings.tier_resolver is not None,
        preempt_after=settings.preempt_after * 1000,
        retention=pack((ttl, settings.status_max, failed_ttl, settings.failed_bytes, usage_ttl)),
        tiers={name: pack(_record(**vars(tier))) for name, tier in settings.tiers.items()},
    )
    return rules._replace(digest=hashlib.sha256(pack(rules)).hexdigest()[:6])


def declared_limits(plans: Iterable[Plan]) -> dict[str, Rate | int]:
    limits: dict[str, Rate | int] = {}
    for plan in plans:
        for use in plan.uses:
            if limits.setdefault(use.name, use.limit.allowance) != use.limit.allowance:
                raise ConfigurationError(
                    f"The limit {use.name!r} is one budget, but it is declared as {limits[use.name]}"
                    f" and, on {plan.task}, as {use.limit.allowance}. Rate, algorithm and burst must agree."
                )
    return limits


def _task_record(plan: Plan, rate: Rate | None) -> dict[str, Any]:
    uses = [
        _record(
            name=use.name,
            group=plan.grouped.index(use) + 1 if use.by else None,
            priced=plan.priced.index(use) + 1 if use.cost else None,
            cost=None if use.cost else use.limit.cost,
            **stored_allowance(use.limit.allowance),
        )
        for use in plan.uses
    ]
    return _record(
        shape=plan.shape,
        rate=rate,
        declared=str(rate),
        limits=uses or None,
        preemptible=plan.preemptible or None,
        forgets_failed=not plan.keep_failed or None,
    )


@dataclass(frozen=True)
class Policy:
    """All that one worker's code and settings say about limits."""

    digest: str
    text: bytes

    @classmethod
    def of(cls, settings: Settings, plans: Collection[Plan], *, celery_rates: bool = True) -> Policy:
        entries = {f"task:{plan.task}": _task_record(plan, plan.rate if celery_rates else None) for plan in plans}
        entries |= {f"limit:{name}": stored_allowance(limit) for name, limit in declared_limits(plans).items()}
        entries |= {f"queue:{name}": _record(**vars(queue)) for name, queue in settings.queues.items()}
        named = [("rules", rules_of(settings)), *sorted(entries.items())]
        text = pack([part for name, entry in named for part in (name, pack(entry))])
        return cls(hashlib.sha256(text).hexdigest()[:12], text)
