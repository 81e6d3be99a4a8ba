"""The attempts that a worker holds, from their grant until Redis has their outcome."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...store.work import Grant, Settlement

if TYPE_CHECKING:
    from .runs import Run

PAGE = 64

Page = list[tuple[Settlement, Callable[[], None] | None]]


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

    def next_page(self) -> Page:
        page: Page = []
        with contextlib.suppress(IndexError):
            while self.unsettled and len(page) < PAGE:
                page.append(self.unsettled.popleft())
        return page

    @contextlib.contextmanager
    def settling(self, page: Page) -> Iterator[None]:
        """Goes around the script call that carries the page, and takes the page back if the call fails."""
        try:
            yield
        except BaseException:
            self.unsettled.extendleft(reversed(page))
            raise
        self._close(page)

    def write_off(self) -> None:
        """Goes on as if Redis had the outcomes that it could not be told."""
        while page := self.next_page():
            self._close(page)

    def _close(self, page: Page) -> None:
        for settlement, then in page:
            self.held.pop(settlement[1], None)
            if then:
                then()
