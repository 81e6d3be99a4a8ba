"""A task decorator through which type checkers keep sight of the function's parameters.

Celery's own decorators lose them as soon as they are given a ``base``.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, overload

import celery

from ..model.errors import ConfigurationError
from .base import TenantTask

P = ParamSpec("P")
R = TypeVar("R")

if TYPE_CHECKING:

    class AsyncTask(TenantTask[P, R]):
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...  # type: ignore[override]


class Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> TenantTask[P, R]: ...


class BindingDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> TenantTask[P, R]: ...


@overload
def tenant_task(app: celery.Celery[Any] | None = None, *, bind: Literal[True], **options: Any) -> BindingDecorator: ...
@overload
def tenant_task(
    app: celery.Celery[Any] | None = None, *, bind: Literal[False] = False, **options: Any
) -> Decorator: ...
def tenant_task(app: Any = None, **options: Any) -> Any:
    """``app.task(base=TenantTask, ...)``, or ``shared_task`` if there is no ``app``."""
    if inspect.isfunction(app):
        raise ConfigurationError(f"{app.__name__}: write @tenant_task(), with parentheses.")
    decorator: Any = celery.shared_task if app is None else app.task
    return decorator(**{"base": TenantTask, **options})
