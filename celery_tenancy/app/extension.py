"""Makes an app's parts, each when it is first needed. Other code is handed the parts that it uses."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import celery
from kombu.utils.imports import symbol_by_name

from ..compat import django_threads, private
from ..model.settings import Settings, given_settings, parse_settings
from ..model.text import match
from ..store.connection import Store
from ..store.tiers import known_tiers
from .connections import is_redis, open_store
from .queues import Queues
from .tiers import Tiers

#: What takes sends, for each value of ``tenancy_backlog``.
BACKLOGS = {
    "redis": "celery_tenancy.sending.backlog:Backlog",
    "broker": "celery_tenancy.broker_backlog.sending:BrokerBacklog",
}

#: For an app that has switched Celery's pool off, where a connection for each send would be slow.
DEFAULT_POOL_LIMIT = 10

#: The option of a call that says whether the send guards apply.
GUARD = "guard"
#: The option by which ``check_send`` stops a send short. It holds ``pending``.
CHECK_ONLY = "tenancy_check_only"


class Extension:
    def __init__(self, app: Any) -> None:
        self.app = app
        #: Set once a task of one of our base classes is bound to the app.
        self.has_tasks = False

    @cached_property
    def _given(self) -> list[tuple[str, Any]]:
        return given_settings(*private.configuration_keys(self.app))

    @property
    def in_use(self) -> bool:
        return self.has_tasks or bool(self._given)

    @cached_property
    def settings(self) -> Settings:
        if any(match(name, ["tenancy_tier_resolver"]) for name, _ in self._given):
            django_threads.set_up()  # The resolver may read models.
        return parse_settings(self._given)

    @cached_property
    def broker(self) -> Any:
        """A description of the broker. It is never connected."""
        return self.app.connection_for_write()

    def is_own_broker(self, options: dict[str, Any]) -> bool:
        """False if a send's ``connection`` or ``producer`` leads elsewhere. The workers there adopt its message."""
        connection = options.get("connection") or getattr(options.get("producer"), "connection", None)
        return connection is None or bool(connection.as_uri() in self._broker_uris)

    @cached_property
    def _broker_uris(self) -> set[str]:
        """A connection may have failed over to any of those that ``broker_url`` lists."""
        return {self.broker.as_uri(), *(self.app.connection_for_write(url).as_uri() for url in self.broker.alt)}

    def check_send(self, task: Any, args: Any, kwargs: Any, options: dict[str, Any], pending: int = 0) -> None:
        """Raises what the send would, and spends the enqueue limit, but stores and announces nothing.

        ``pending`` more tasks, which were checked before and are still to be sent, count toward ``max_backlog``.
        """
        if not self.app.conf.task_always_eager:
            own = {CHECK_ONLY: pending, "headers": dict(options.get("headers") or {})}
            # Not the task's own apply_async, which may do something that must happen once, such as taking a lock.
            celery.Task.apply_async(task, args, kwargs, **{**options, **own})

    @cached_property
    def backlog_name(self) -> str:
        return self.settings.backlog or ("redis" if is_redis(self.broker) else "broker")

    @cached_property
    def backlog(self) -> Any:
        return symbol_by_name(self.backlog_name, BACKLOGS)(self.app, self.store, self.tiers, self.queues)

    @cached_property
    def store(self) -> Store:
        return open_store(self.settings, self.broker, self.app.conf.broker_pool_limit or DEFAULT_POOL_LIMIT)

    @cached_property
    def tiers(self) -> Tiers:
        return Tiers(self.settings, lambda tenants: known_tiers(self.store, tenants))

    @cached_property
    def queues(self) -> Queues:
        return Queues(self.app, self.settings, self.broker)


def extension_of(app: Any) -> Extension:
    try:
        return app._tenancy  # type: ignore[no-any-return]
    except AttributeError:
        extension = app._tenancy = Extension(app)
        return extension
