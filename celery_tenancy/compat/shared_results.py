"""A result whose id another result in this process may have too.

Before 5.7, a backend that pushes results tells only one holder of an id, and stops listening when any is collected.
"""

from __future__ import annotations

from typing import Any

import celery
from celery.backends import base

_Polls: Any = vars(base)["SyncBackendMixin"]
_TELLS_EVERY_HOLDER = vars(celery)["VERSION"] >= (5, 7)


class _Listeners:
    """The results that a backend's consumer tells beside the one holder that it knows of."""

    def __init__(self, consumer: Any) -> None:
        self.by_id: dict[str, list[Any]] = {}
        self._tell_holder, self._cancel = consumer.on_state_change, consumer.cancel_for
        consumer.on_state_change, consumer.cancel_for = self._on_state_change, self._cancel_for

    def _on_state_change(self, meta: dict[str, Any], message: Any) -> None:
        self._tell_holder(meta, message)
        for result in list(self.by_id.get(meta.get("task_id", ""), ())):
            result._maybe_set_cache(dict(meta))

    def _cancel_for(self, task_id: str) -> None:
        if task_id not in self.by_id:
            self._cancel(task_id)


class Shared:
    """The backend of a result that begins to listen only after its task was sent."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._backend,)

    def _listen(self, result: Any, weak: bool) -> None:
        self._backend.add_pending_result(result, weak=weak)

    def add_pending_result(self, result: Any, weak: bool = False) -> Any:
        if not result._cache:
            self._listen(result, weak)
            # The task may have ended already, and the callbacks of `then` would wait for ever.
            result.ready()
        return result


class Polling(Shared, _Polls):  # type: ignore[misc]
    """Waits by asking, and so never takes the place of the id's other holder."""

    def _listen(self, result: Any, weak: bool) -> None:
        consumer = self._backend.result_consumer
        if not hasattr(consumer, "tenancy_listeners"):
            consumer.tenancy_listeners = _Listeners(consumer)
        consumer.tenancy_listeners.by_id.setdefault(result.id, []).append(result)
        consumer.drainer.start()
        consumer.consume_from(result.id)

    def remove_pending_result(self, result: Any) -> Any:
        consumer = self._backend.result_consumer
        by_id = consumer.tenancy_listeners.by_id if hasattr(consumer, "tenancy_listeners") else {}
        if result._cache and result.id in by_id:
            by_id[result.id] = [each for each in by_id[result.id] if each is not result]
            if not by_id[result.id]:
                del by_id[result.id]
                consumer.cancel_for(result.id)
        return result


def sharing(backend: Any) -> Any:
    if not backend.is_async:
        return backend
    return Shared(backend) if _TELLS_EVERY_HOLDER else Polling(backend)
