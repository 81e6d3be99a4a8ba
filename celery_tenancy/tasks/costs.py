"""The true costs that an attempt reports."""

from __future__ import annotations

import logging

from kombu.exceptions import OperationalError

from ..store import work
from ..store.connection import Store
from ..store.work import Grant

logger = logging.getLogger(__name__)


class Costs:
    def __init__(self, store: Store, grant: Grant) -> None:
        self._store, self._grant = store, grant
        self._unreported: dict[str, float] = {}

    def report(self, limit: str, cost: float) -> None:
        self._unreported[limit] = cost
        try:
            self.flush(insist=False)
        except OperationalError as error:
            logger.warning("The task goes on, and its cost for %r is reported when it ends: %s", limit, error)

    def flush(self, *, insist: bool) -> None:
        for limit, cost in list(self._unreported.items()):
            work.report_cost(self._store, self._grant, limit, cost, insist=insist)
            self._unreported.pop(limit, None)
