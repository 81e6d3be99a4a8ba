"""What the parts of ``Tenancy`` share: the store, reading a scope, and the log of actions."""

from __future__ import annotations

import getpass
import os
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from ..app.extension import extension_of
from ..migration.upgrade import Upgrade
from ..model.errors import ConfigurationError, NotFound
from ..model.history import Action, FailedTask, TaskInfo
from ..model.scopes import Scope
from ..model.tenants import TenantId, tenant_id
from ..model.text import brief, choose, printable, whole_number
from ..store import history, reports
from ..store.connection import Store
from ..tasks.base import own_tasks

LONGEST_LOGGED, LARGEST_PAGE = 300, 1000


def page_size(limit: int) -> int:
    if (size := whole_number("limit", limit)) > LARGEST_PAGE:
        raise ConfigurationError(f"limit is {size}; one call returns at most {LARGEST_PAGE}.")
    return size


def selection(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, (str, bytes)):
        raise ConfigurationError(f"Give a list of tasks, not the text {brief(items)}.")
    if len(chosen := list(items)) > LARGEST_PAGE:
        raise ConfigurationError(f"{len(chosen)} tasks are named; one call takes at most {LARGEST_PAGE}.")
    return chosen


def without_passwords(error: object) -> str:
    """An error's text, which may quote a URL."""
    return re.sub(r"://[^/\s]*@", "://***@", str(error))


def local_user() -> str:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):
        # A container's user often has no name.
        name = f"uid {os.getuid()}"
    return f"{name}@{socket.gethostname()}"


class Operator:
    def __init__(self, app: Any, *, user: str | None = None) -> None:
        """``user`` is who the log of actions names. By default it is this process's user and host."""
        self.app, self._user = app, user
        self._extension = extension_of(app)

    @cached_property
    def _upgrade(self) -> Upgrade:
        return Upgrade(self.app)

    @property
    def _store(self) -> Store:
        self._upgrade.keep_up()
        return self._extension.store

    def _queue_name(self, queue: str) -> str:
        known = self._extension.queues.configured()
        if queue not in known:
            known |= {
                *reports.queue_names(self._store),
                *(each.queue for each in reports.scopes(self._store) if each.queue),
            }
        return choose("Queue", queue, known, NotFound)

    def _task_name(self, task: Any) -> str:
        """A name may leave out its module, if no other task ends the same."""
        name, store, known = getattr(task, "name", task), self._store, set(own_tasks(self.app))
        if name not in known:
            known |= {*reports.deployed(store, "task"), *(each for _, each in reports.waiting_tasks(store))}
            known |= {each.task for each in reports.scopes(store) if each.task}
        endings = [each for each in known if each.endswith(f".{name}")]
        if name not in known and len(endings) == 1:
            return endings[0]
        return choose("Task (with a celery_tenancy base class)", name, known, NotFound)

    def _filter(self, tenant: TenantId | None, queue: str | None, task: Any) -> Scope:
        return Scope(
            None if tenant is None else tenant_id(tenant),
            None if queue is None else self._queue_name(queue),
            None if task is None else self._task_name(task),
        )

    def _scope(self, tenant: TenantId | None, queue: str | None, task: Any) -> Scope:
        if tenant is None and queue is None and task is None:
            raise ConfigurationError("Name at least one of a tenant, a queue and a task.")
        return self._filter(tenant, queue, task)

    def _log(self, action: str, tenant: str | None = None, **details: object) -> None:
        self._log_each(action, [(tenant, details)])

    def _log_tasks(self, action: str, tasks: Sequence[TaskInfo | FailedTask]) -> None:
        self._log_each(action, [(each.tenant, {"id": each.id, "task": each.task}) for each in tasks])

    def _log_each(self, action: str, entries: Sequence[tuple[str | None, Mapping[str, object]]]) -> None:
        def shown(value: object) -> str:
            return printable(str(value)[:LONGEST_LOGGED])

        self._user = self._user or local_user()
        given = [
            (tenant, {name: shown(value) for name, value in details.items() if value is not None})
            for tenant, details in entries
        ]
        history.log_actions(self._store, shown(self._user), action, given)

    def actions(self, limit: int = 50, *, tenant: TenantId | None = None) -> list[Action]:
        """What operators did, the newest first. The last 1,000 actions are kept."""
        wanted = None if tenant is None else tenant_id(tenant)
        return [each for each in history.actions(self._store) if wanted in (None, each.tenant)][
            : whole_number("limit", limit)
        ]
