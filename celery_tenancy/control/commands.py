"""Celery's remote control, made durable: revoke, rate_limit and purge."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kombu.exceptions import OperationalError
from kombu.utils.functional import maybe_list

from ..app.connections import is_redis
from ..app.extension import extension_of
from ..compat import private
from ..migration import old
from ..migration.upgrade import Upgrade
from ..model.errors import ConfigurationError
from ..model.rates import parse_celery_rate
from ..model.scopes import Scope
from ..sending.backlog import stamp_marks
from ..sending.publisher import Publisher
from ..store import controls, removal, reports
from ..tasks.base import AbortableTask
from .endings import Endings
from .results import Results

REVOKES = ("revoke", "terminate", "revoke_by_stamped_headers")

Progress = Callable[[int], object]


def revoke_marks(command: str, arguments: Mapping[str, Any]) -> list[str]:
    if command != "revoke_by_stamped_headers":
        return [removal.id_mark(task_id) for task_id in maybe_list(arguments.get("task_id")) or ()]
    stamps = arguments.get("headers") or {}
    if isinstance(stamps, Mapping):
        return stamp_marks(stamps)
    # The command line sends a list of "header=value".
    return [mark for pair in stamps for mark in stamp_marks(dict([pair.partition("=")[::2]]))]


class Commands:
    def __init__(self, app: Any) -> None:
        extension = extension_of(app)
        self._app, self._store, self._queues = app, extension.store, extension.queues
        self._in_broker, self._upgrade = extension.backlog.in_broker, Upgrade(app)
        self._endings = Endings(app, self._store, self._queues, Results(app), extension.settings.lease)

    def revoke(self, marks: Sequence[str], tenant: str | None = None) -> list[str]:
        """Says "cancelled", "finished" or "unknown" of each mark."""
        found, queues = removal.revoke(self._store, marks, tenant)
        self._endings.store_results(queues)
        return found

    def evict(self, scope: Scope, how: str, progress: Progress | None = None) -> int:
        """Takes every job out first, so that none starts while results are being written."""
        self._upgrade.require_moved(scope)
        taken, queues = removal.evict(self._store, scope, how)
        self._endings.store_results(queues, progress)
        return taken

    def cancel_all(self, scope: Scope, progress: Progress | None) -> int:
        self._upgrade.require_moved(scope)
        # In this order, or the slots that the aborted tasks free would go to the waiting ones.
        taken, queues = removal.evict(self._store, scope, "cancel")
        aborted = removal.abort_running(self._store, scope) + self._upgrade.abort_running(scope)
        self._endings.store_results(queues, progress)
        # A running task may have sent its retry in between.
        return taken + aborted + self.evict(scope, "cancel", progress)

    def store_owed_results(self, queues: Iterable[str]) -> None:
        self._endings.store_results(queues)

    def set_task_rate(self, name: str, rate: object) -> bool:
        """Returns False if the task is not one of ours."""
        task = private.registered_task(self._app, name)
        if isinstance(task, AbortableTask):
            controls.set_task_rate(self._store, name, parse_celery_rate("rate_limit", rate), task._tenancy.rate)
        return isinstance(task, AbortableTask)

    def purge(self, queues: Iterable[str]) -> int:
        """Cancels what waits for these queues. Returns how many of them the broker's own purge will not count."""
        purged = 0
        with Publisher(self._app, self._queues) as publisher:
            for queue in queues:
                cancelled = self.evict(Scope(queue=queue), "cancel")
                purged += 0 if self._in_broker else cancelled
                for name in set(self._queues.for_tiers(queue)) - {queue}:
                    with publisher.channel() as channel:
                        bound = self._queues.declaration(name)(channel)
                        bound.declare()
                        purged += bound.purge() or 0
        return purged


def has_store(app: Any) -> bool:
    """The command line does not import an app's tasks, so Redis itself is asked whether the app has a store."""
    extension = extension_of(app)
    if not app.finalized and app.autofinalize:
        app.finalize()
    if extension.in_use:
        return not app.conf.task_always_eager
    with contextlib.suppress(OperationalError, ConfigurationError):
        return is_redis(extension.broker) and (reports.is_in_use(extension.store) or old.is_in_use(extension.store))
    return False
