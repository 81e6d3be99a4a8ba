"""Makes an app's parts, each when it is first needed. Other code is handed the parts that it uses."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from kombu.utils.imports import symbol_by_name

from ..compat import private
from ..model.settings import Settings, given_settings, parse_settings
from ..store.connection import Store
from .connections import is_redis, open_store
from .queues import Queues
from .tiers import Tiers

#: What takes sends, for each value of ``tenancy_backlog``.
BACKLOGS = {
    "redis": "celery_tenancy.sending.backlog:Backlog",
    "broker": "celery_tenancy.broker_backlog.sending:BrokerBacklog",
}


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
        return parse_settings(self._given)

    @cached_property
    def broker(self) -> Any:
        """A description of the broker. It is never connected."""
        return self.app.connection_for_write()

    def is_own_broker(self, options: dict[str, Any]) -> bool:
        """False if a send's ``connection`` or ``producer`` leads elsewhere. The workers there adopt its message."""
        connection = options.get("connection") or getattr(options.get("producer"), "connection", None)
        return connection is None or bool(connection.as_uri() == self.broker.as_uri())

    @cached_property
    def backlog_name(self) -> str:
        return self.settings.backlog or ("redis" if is_redis(self.broker) else "broker")

    @cached_property
    def backlog(self) -> Any:
        return symbol_by_name(self.backlog_name, BACKLOGS)(self.app, self.store, self.tiers, self.queues)

    @cached_property
    def store(self) -> Store:
        return open_store(self.settings, self.broker)

    @cached_property
    def tiers(self) -> Tiers:
        return Tiers(self.settings)

    @cached_property
    def queues(self) -> Queues:
        return Queues(self.app, self.settings, self.broker)


def extension_of(app: Any) -> Extension:
    try:
        return app._tenancy  # type: ignore[no-any-return]
    except AttributeError:
        extension = app._tenancy = Extension(app)
        return extension
