"""Celery keeps the current task and request for each thread. These carry them into a coroutine."""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from typing import Any

from celery import _state
from celery.utils import threads

from ..model.errors import ConfigurationError

_owner: ContextVar[object] = ContextVar("stack_owner")
# `_owner.get(get_ident())`, with no Python frame, since every task of the process comes through here.
_identify = partial(next, map(_owner.get, iter(threads.get_ident, None)))

_celery_state: Any = _state


class Stacks:
    """A copy of what the current thread or coroutine sees."""

    def __init__(self) -> None:
        tasks = _celery_state._task_stack
        if not hasattr(tasks, "_local"):
            raise ConfigurationError("Coroutines cannot see their task while Celery's USE_FAST_LOCALS is set.")
        self._app = _state.get_current_app()
        self._contents = [(stack, list(stack.stack)) for stack in (tasks, *(t.request_stack for t in tasks.stack))]

    def enter(self) -> None:
        """From now on the current context, which must be a new one, and those copied from it see the copy."""
        _owner.set(self)
        self._app.set_current()
        for stack, content in self._contents:
            stack.__ident_func__ = _identify
            stack._local.__storage__[self] = {"stack": content}

    def leave(self) -> None:
        for stack, _ in self._contents:
            stack._local.__storage__.pop(self, None)
