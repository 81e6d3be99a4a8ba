"""The attempts that a worker holds, from their grant until Redis has their outcome."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...store.work import Grant, Settlement

if TYPE_CHECKING:
    from .runs import Run

PAGE = 100


class Ledger:
    def __init__(self) -> None:
        #: By ticket. None stands for a ticket that has been granted or asked for, but is not running.
        self.held: dict[str, Run | None] = {}
        self.unsettled: deque[tuple[Settlement, Callable[[], None] | None]] = deque()

    def running(self) -> list[Run]:
        return [run for run in list(self.held.values()) if run and not run.is_over]

    def settle(
        self,
        grant: Grant,
        outcome: str,
        detail: Any = False,
        runtime: float | bool = False,
        then: Callable[[], None] | None = None,
    ) -> None:
        """``then`` is called once Redis has the outcome."""
        self.unsettled.append(((grant.job, grant.ticket, outcome, runtime, detail), then))

    @contextlib.contextmanager
    def settling(self) -> Iterator[list[Settlement]]:
        """Lends a page of settlements to one script call, and takes them back if it fails."""
        page: list[tuple[Settlement, Callable[[], None] | None]] = []
        with contextlib.suppress(IndexError):
            while self.unsettled and len(page) < PAGE:
                page.append(self.unsettled.popleft())
        try:
            yield [settlement for settlement, _ in page]
        except BaseException:
            self.unsettled.extendleft(reversed(page))
            raise
        for settlement, then in page:
            self.held.pop(settlement[1], None)
            if then:
                then()
