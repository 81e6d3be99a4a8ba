"""A result whose id another result in this process may have too.

Before 5.7, a backend that pushes results tells only one holder of an id, and stops listening when any is collected.
"""

from __future__ import annotations

from typing import Any

import celery
from celery.backends import base

_Polls: Any = vars(base)["SyncBackendMixin"]
_TELLS_EVERY_HOLDER = vars(celery)["VERSION"] >= (5, 7)


class Polling(_Polls):  # type: ignore[misc]
    """Waits by asking, and so leaves the backend's subscriptions alone."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Polling, (self._backend,)


def sharing(backend: Any) -> Any:
    return Polling(backend) if backend.is_async and not _TELLS_EVERY_HOLDER else backend
