"""Celery's ``pydantic=True`` dumps the model that a task returns, but an ``async def`` returns only a coroutine."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from celery.app import base


def result_dumper(function: Any) -> Callable[[Any], Any] | None:
    """What Celery's wrapper would do with the result, if ``function`` is that wrapper."""
    if getattr(function, "__globals__", None) is not vars(base):
        return None
    given = inspect.getclosurevars(function).nonlocals
    return lambda result: (
        result.model_dump(**given["dump_kwargs"]) if isinstance(result, given["BaseModel"]) else result
    )
