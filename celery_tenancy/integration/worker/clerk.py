"""A worker's paperwork: results, signals and policy changes, done away from the event loop."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...store import controls, removal
from ...store.link import OUTAGES
from ..endings import write_endings
from .chores import Chore

if TYPE_CHECKING:
    from .node import Node

RECHECK_SECONDS = 0.06
FORGET_EVERY = 60


class Clerk:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._papers: deque[Callable[[], object]] = deque()
        self._forget_at = time.monotonic() + FORGET_EVERY
        self.has_endings = False
        self.version_to_apply: str | None = None
        self.chore = Chore("The tenancy clerk", self.work)

    def add(self, paper: Callable[[], object]) -> None:
        self._papers.append(paper)
        self.chore.poke()

    def work(self) -> float | None:
        node = self._node
        version, self.version_to_apply = self.version_to_apply, None
        if version:
            controls.apply_policy(node.runtime.link, version)
        while self._papers:
            paper = self._papers.popleft()
            try:
                paper()
            except OUTAGES:
                self._papers.appendleft(paper)
                raise
        if self.has_endings:
            self.has_endings = False
            if write_endings(node.runtime, node.queues, node.send_event):
                self.has_endings = True
        if time.monotonic() >= self._forget_at:
            self._forget_at = time.monotonic() + FORGET_EVERY
            self._forget_lost_messages()
        return RECHECK_SECONDS if self.has_endings else FORGET_EVERY

    def _forget_lost_messages(self) -> None:
        """The broker drops a message without a word when it expires or is purged. Its job would count for ever."""
        node = self._node
        for queue in node.queues if node.runtime.in_broker else ():
            if node.intake.is_empty(queue):
                removal.evict(node.runtime.link, "queue", queue, "forget")
