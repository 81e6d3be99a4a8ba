"""Seeing to the jobs that will not run. Whoever cancelled one stores its result if it can; a worker does the rest."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from billiard.exceptions import WorkerLostError
from celery.utils.functional import noop
from kombu.exceptions import OperationalError
from kombu.serialization import prepare_accept_content

from ..app.queues import Queues
from ..model.errors import InvalidTask
from ..sending.publisher import Publisher
from ..store import announcements, removal, reports
from ..store.announcements import Announcement
from ..store.connection import Store
from ..store.messages import Envelope
from ..store.removal import Ending
from .results import BackendFull, Results, Revoked, request_of

logger = logging.getLogger(__name__)

#: How many announcements wait for a queue that no worker serves.
KEPT_UNSERVED = 1000
#: In bytes. A larger message is announced without its arguments, so that a clear frees memory.
LARGEST_SERVED, LARGEST_UNSERVED = 65536, 2048
PAGES_A_TURN = 5


def _error_of(ending: Ending) -> Exception:
    if ending.verdict == "lost":
        return WorkerLostError(f"The task's process or worker died on all of its {ending.detail} deliveries.")
    if ending.verdict in ("unreadable", "released"):
        return InvalidTask(f"The task's stored message cannot be unpacked: {ending.detail or 'it was to be released'}")
    terminated, signum = ending.detail or (False, None)
    return Revoked(terminated=terminated, signum=signum or None, expired=ending.verdict == "expired")


class Endings:
    def __init__(self, app: Any, store: Store, queues: Queues, results: Results, loan: float) -> None:
        self._app, self._store, self._queues, self._results, self._loan = app, store, queues, results, loan
        self._accept = prepare_accept_content(app.conf.accept_content)

    def finish_some(self, queue: str) -> tuple[int, bool]:
        """For a worker. Returns how many it finished, and whether some have to wait a moment longer."""
        return self._go_through(queue, partial(self._finish, queue), noop, PAGES_A_TURN)

    def take_announcements(self, queue: str) -> list[Callable[[], object]]:
        """For a worker, which makes each call."""
        return [partial(self._finish, queue, *each) for each in announcements.take(self._store, queue)]

    def store_results(self, queues: Iterable[str], progress: Callable[[int], object] | None = None) -> None:
        """For whoever cancelled the jobs."""
        try:
            for queue in queues:
                self._store_results(queue, progress or noop)
        except BackendFull as error:
            logger.warning("The tasks are cancelled, and workers store their results later. %s", error)

    def _store_results(self, queue: str, progress: Callable[[int], object]) -> None:
        is_served = any(queue in worker.queues for worker in reports.workers(self._store))
        largest = LARGEST_SERVED if is_served else LARGEST_UNSERVED
        passed: list[Announcement] = []

        def store(ending: Ending, is_stored: bool) -> bool:
            message = self._message(queue, ending)
            request = request_of(ending.id, message)
            can_store = self._results.has_backend(ending.task) and (message is None or request.args is not None)
            if can_store and not is_stored and not self._store_result(ending, request):
                return False
            has_canvas = request.args is None or request.chain or request.chord or request.errbacks
            if message and len(ending.message) > largest and (can_store or not has_canvas):
                ending = ending._replace(message=Envelope.unpack(ending.message)._replace(body=b"").pack())
            if ending.message or not can_store:
                passed.append(Announcement(ending, can_store))
            return True

        def pass_on(count: int) -> None:
            if passed:
                may_drop = not is_served and all(each.is_stored for each in passed)
                announcements.add(self._store, queue, passed, keep=KEPT_UNSERVED if may_drop else None)
                passed.clear()
            progress(count)

        self._go_through(queue, store, pass_on, sys.maxsize)

    def _go_through(
        self, queue: str, handle: Callable[[Ending, bool], bool], after_page: Callable[[int], None], pages: int
    ) -> tuple[int, bool]:
        """``handle`` is told whether the result is stored, and returns False if the task has in fact succeeded."""
        #: The jobs to erase, by what ``handle`` returned.
        done: dict[bool, list[str]] = {True: [], False: []}

        def take(loan: float) -> tuple[list[Ending], bool]:
            written, succeeded = done[True], done[False]
            done[True], done[False] = [], []
            return removal.take_endings(self._store, queue=queue, written=written, succeeded=succeeded, loan=loan)

        count, postponed = 0, False
        with Publisher(self._app, self._queues) as publisher:
            try:
                for _ in range(pages):
                    endings, later = take(self._loan)
                    postponed = postponed or later
                    stored = self._store_revokes(queue, endings)
                    try:
                        for ending in endings:
                            finish = partial(handle, ending, ending.job in stored)
                            if (ended := self._deal_with(queue, ending, finish, publisher)) is not None:
                                done[ended].append(ending.job)
                    finally:
                        if size := len(done[True]) + len(done[False]):
                            after_page(size)
                    if not size:
                        break
                    count += size
            finally:
                if any(done.values()):
                    # Or they would get their errbacks a second time.
                    take(0)
        return count, postponed

    def _store_revokes(self, queue: str, endings: list[Ending]) -> set[str]:
        """Returns the jobs whose results it stored. The rest are stored one by one."""
        revokes = {}
        for ending in endings if len(endings) > 1 else ():
            if ending.verdict in ("revoked", "expired"):
                request = request_of(ending.id, message := self._message(queue, ending))
                if message is None or request.args is not None:
                    revokes[ending.job] = (ending.task, request, _error_of(ending))
        try:
            return self._results.store_revokes(revokes)
        except OperationalError:
            raise
        except Exception as error:
            logger.warning("Cannot store a page of results together, so each is tried alone: %r", error)
            return set()

    def _deal_with(self, queue: str, ending: Ending, finish: Callable[[], bool], publisher: Publisher) -> bool | None:
        """None leaves it owed."""
        if ending.verdict == "released" and (message := self._message(queue, ending)):
            publisher.publish(message, queue)
            return True
        try:
            return finish()
        except OperationalError:
            raise
        except Exception:
            logger.exception("Cannot store the result of %s[%s]. A worker tries again later.", ending.task, ending.id)
            return None

    def _message(self, queue: str, ending: Ending) -> Any:
        try:
            return Envelope.unpack(ending.message).as_message(queue, self._accept) if ending.message else None
        except Exception as error:
            logger.error("The stored message of %s[%s] cannot be unpacked: %r", ending.task, ending.id, error)
            return None

    def _store_result(self, ending: Ending, request: Any) -> bool:
        store = partial(self._results.store, ending.task, error=_error_of(ending))
        try:
            return store(request)
        except OperationalError:
            raise
        except Exception:
            logger.exception("Cannot end the chain or chord of %s[%s].", ending.task, ending.id)
            return store(request_of(ending.id, None))

    def _finish(self, queue: str, ending: Ending, is_stored: bool) -> bool:
        request = request_of(ending.id, self._message(queue, ending))
        ended = is_stored or self._store_result(ending, request)
        # A cancelled task whose message is in the broker is announced when that message comes.
        if ended and (ending.message or ending.verdict == "unreadable"):
            self._results.announce(ending.task, request, _error_of(ending))
        return ended
