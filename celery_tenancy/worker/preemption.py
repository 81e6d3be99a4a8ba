"""While preemptible tasks run here, the worker has Redis look whether one should step aside."""

from __future__ import annotations

from ..store import work
from ..store.connection import Store
from .attempts import Ledger
from .routine import Routine

#: A task that ends this soon never costs a call.
FIRST_LOOK = 0.05


class Preemption:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store, self._ledger = store, ledger
        self._is_looking = False
        self.routine = Routine("Preemption", self._look)

    def on_start(self) -> None:
        if not self._is_looking:
            self.routine.poke()

    def _look(self) -> float | None:
        was_looking, self._is_looking = self._is_looking, False
        queues = {each.grant.queue for each in self._ledger.running() if each.request.task._tenancy.preemptible}
        if not queues:
            return None
        self._is_looking = True
        return work.preempt(self._store, self._ledger.worker, sorted(queues)) if was_looking else FIRST_LOOK
