"""Checking what a task declares, and making its plan."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import celery

from ..model.errors import ConfigurationError
from ..model.keys import KeyRule, declared_rule
from ..model.limits import Limit
from ..model.plans import Plan
from ..model.rates import parse_celery_rate
from ..model.text import flag, whole_number

STRATEGY = "celery_tenancy.bootstep.step:strategy"

KEY_OPTIONS = ("unique", "debounce", "ordered")
#: Each of our task options, and the first base class that reads it.
OPTIONS = {
    **dict.fromkeys(("tenant_key", *KEY_OPTIONS), "TenantTask"),
    "limits": "RateLimitedTask",
    **dict.fromkeys(("max_deliveries", "preemptible", "keep_failed"), "AbortableTask"),
}

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # An annotation may name something that is imported only for type checkers.
    _signature = partial(inspect.signature, annotation_format=Format.STRING)
else:
    _signature = inspect.signature


def _our_bases(cls: Any) -> set[str]:
    return {base.__name__ for base in cls.__mro__ if base.__module__ == f"{__package__}.base"}


def _run_signature(cls: Any) -> inspect.Signature:
    takes_self = not isinstance(inspect.getattr_static(cls, "run"), (staticmethod, classmethod))
    return _signature(partial(cls.run, None) if takes_self else cls.run)


def _is_meant_for_us(cls: Any, option: str) -> bool:
    """A task with another base may have an attribute of its own under the same name."""
    value = getattr(cls, option)
    if any(isinstance(each, (Limit, KeyRule)) for each in (value if isinstance(value, (list, tuple)) else [value])):
        return True
    if option in KEY_OPTIONS:
        # Other packages have options of these names.
        return False
    if getattr(cls, "_decorated", False):
        return not any(hasattr(base, option) for base in cls.__bases__)
    return option == "tenant_key" and isinstance(value, str) and value in _run_signature(cls).parameters


def _check_options(cls: Any, name: str) -> None:
    ours = _our_bases(cls)
    for option, base in OPTIONS.items():
        if (
            getattr(cls, option, None)
            and base not in ours
            and ((ours and option not in KEY_OPTIONS) or _is_meant_for_us(cls, option))
        ):
            raise ConfigurationError(f"{name}: {option} needs base={base}, from celery_tenancy.")


def _check_strategy(cls: Any, name: str) -> None:
    for base in cls.__mro__:
        if base is not celery.Task and vars(base).get("Strategy", STRATEGY) != STRATEGY:
            raise ConfigurationError(
                f"{name}: {base.__name__} has a Strategy of its own for taking tasks from the broker, so it cannot be "
                "combined with a base class of celery_tenancy. Give the task one of the two."
            )


def checked(register: Callable[..., Any], app: Any, /, *args: Any, **options: Any) -> Any:
    """Goes around the registration of any task, since with another base our options would be ignored."""
    task = register(app, *args, **options)
    _check_options(task.__class__, task.name)
    return task


def make_plan(cls: Any, name: str) -> Plan:
    _check_options(cls, name)
    _check_strategy(cls, name)
    if inspect.isasyncgenfunction(inspect.unwrap(cls.run)):
        raise ConfigurationError(f"{name} is an asynchronous generator, so nothing would run it. Remove its yield.")
    cls.max_deliveries = whole_number(f"{name}: max_deliveries", cls.max_deliveries)
    keep_failed, has_tenant = flag(f"{name}: keep_failed", cls.keep_failed), "TenantTask" in _our_bases(cls)
    key_options = {option: getattr(cls, option) for option in KEY_OPTIONS if has_tenant}
    return Plan(
        name,
        _run_signature(cls),
        tenant_key=getattr(cls, "tenant_key", None),
        limits=getattr(cls, "limits", None),
        rate=parse_celery_rate(f"{name}: rate_limit", cls.rate_limit),
        has_tenant=has_tenant,
        key_rule=declared_rule(name, key_options, keep_failed=keep_failed),
        preemptible=flag(f"{name}: preemptible", cls.preemptible),
        keep_failed=keep_failed,
        is_async=is_async(cls.run),
    )


def is_async(function: Any) -> bool:
    """Also true of a decorator's wrapper around an ``async def``."""
    return inspect.iscoroutinefunction(inspect.unwrap(function, stop=inspect.iscoroutinefunction))
