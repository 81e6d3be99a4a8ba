"""One tick of a slot processor."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from billiard.exceptions import WorkerLostError
from celery.exceptions import SoftTimeLimitExceeded

from ..app.extension import extension_of
from ..model.errors import Aborted, Interruption
from ..model.slots import RETRIES, Failure, Progress, Slot, Timetable, item_key
from ..model.text import brief
from ..store.slots import LockLost, SlotLock
from ..tasks.attempt import current_attempt

logger = logging.getLogger(__name__)

# A killed worker repeats at most this much of a slot that has keys.
SAVE_SECONDS, SAVE_KEYS = 0.02, 1000
LOGGED_ERRORS_A_PASS = 10

#: These stop the run. They are not the fault of an item.
_STOPS = (Interruption, SoftTimeLimitExceeded, LockLost)


class Paused(Exception):
    """An operator paused the processor in mid-slot."""


class Tick:
    def __init__(self, processor: Any, timetable: Timetable, *, has_key: bool) -> None:
        attempt, extension = current_attempt.get(), extension_of(processor.app)
        self.processor, self.signal, self.timetable, self.has_key = (
            processor,
            processor.abort_signal,
            timetable,
            has_key,
        )
        patience = max(extension.settings.lease, timetable.every / 1000)
        self.lock = SlotLock(extension.store, processor.name, attempt.grant if attempt else None, patience)
        self.errors = self.keys_done = 0

    def run(self) -> None:
        if not self.lock.acquire():
            return
        self.progress = self.lock.progress or Progress(self.timetable.total, self.timetable.every, self.lock.now)
        try:
            with contextlib.suppress(LockLost, Paused):
                self._record_death()
                if not self.lock.paused:
                    self._retry_failures()
                    self._run_due_slots()
        finally:
            self.lock.save(self.progress, unlock=True)

    def _slot(self, of: Progress | Failure) -> Slot:
        return Slot(of.index, of.total, of.cycle_number, self.progress.processed)

    def _record_death(self) -> None:
        """The last run left no word of how its pass ended. That counts as a try, or one item could stop all slots."""
        progress = self.progress
        for failure in (*progress.retrying, self._due_slot()):
            if failure.label == progress.under_way:
                failure.has_died = True
                if item := progress.item_under_way:
                    failure.suspects = [*(each for each in failure.suspects if each != item), item]
                logger.error("A pass over slot %d of %s was killed.", failure.index, self.processor.name)
                self._record(failure, WorkerLostError("Its process died, or hit a hard time limit."), 1)
                return

    def _due_slot(self) -> Failure:
        return Failure(self.progress.index, self.progress.total, self.progress.cycle_number)

    def _retry_failures(self) -> None:
        progress = self.progress
        for failure in [each for each in progress.failed if each.label in self.lock.asked_to_retry]:
            progress.failed.remove(failure)
            failure.tries = 0
            progress.retrying.append(failure)
        for failure in progress.retrying[: self.processor.catch_up]:
            self._try(failure)

    def _run_due_slots(self) -> None:
        progress = self.progress
        progress.limit_arrears(self.lock.now)
        for _ in range(self.processor.catch_up):
            if progress.finished or progress.passed or progress.due > self.lock.now:
                break
            slot = self._slot(progress)
            if self._asks_to_stop(slot):
                return
            self._try(self._due_slot(), slot)
            self._asks_to_stop(slot)
        if progress.passed and not progress.retrying and not progress.finished:
            self._finish(Slot(progress.total - 1, progress.total, progress.cycle_number, progress.processed))

    def _try(self, failure: Failure, slot: Slot | None = None) -> None:
        """Makes one pass. Only a pause, an abort and a ``RetryAfter`` end it without counting."""
        progress, self.keys_done = self.progress, 0
        self._check_for_stop()
        progress.under_way = failure.label
        try:
            self.lock.save(progress)
            error, tries = self._pass(slot or self._slot(failure), failure)
        except (Interruption, Paused, SoftTimeLimitExceeded) as stop:
            progress.under_way = progress.item_under_way = ""
            # A slot with keys that is merely longer than the time limit gets further each time.
            is_stuck = isinstance(stop, SoftTimeLimitExceeded) and not self.keys_done
            if is_stuck or (isinstance(stop, Aborted) and not self.signal.aborted):
                self._record(failure, stop, 1)
            raise
        self._record(failure, error, tries)

    def _asks_to_stop(self, slot: Slot) -> bool:
        if self.processor.should_stop(slot):
            self._finish(slot)
        return self.progress.finished

    def _finish(self, slot: Slot) -> None:
        self._call_hook(lambda: self.processor.on_complete(slot))
        self.progress.finished = True
        self.progress.failed += self.progress.retrying
        self.progress.retrying = []

    def _record(self, failure: Failure, error: Exception | None, tries: int) -> None:
        progress, forget = self.progress, [failure]
        progress.under_way = progress.item_under_way = ""
        if failure in progress.retrying:
            progress.retrying.remove(failure)
        else:
            progress.advance(self.timetable, self.processor.run_once)
        if error:
            failure.tries, failure.error = failure.tries + tries, f"{type(error).__name__}: {brief(str(error))}"
            forget = self.progress.record(failure)
        self.lock.save(self.progress, forget=[each.label for each in forget])

    def _call_hook(self, hook: Callable[[], None]) -> None:
        try:
            hook()
        except _STOPS:
            raise
        except Exception:
            logger.exception("A hook of the slot processor %s failed.", self.processor.name)

    def _report(self, error: Exception, item: Any, slot: Slot) -> None:
        self.errors += 1
        if self.errors <= LOGGED_ERRORS_A_PASS:
            key = f" on key {brief(self.processor.key(item))}" if item is not None and self.has_key else ""
            logger.error("Slot %d of %s had an error%s.", slot.index, self.processor.name, key, exc_info=error)
        self._call_hook(lambda: self.processor.on_error(error, item, slot))

    def _pass(self, slot: Slot, failure: Failure) -> tuple[Exception | None, int]:
        """Goes over a slot once. Returns its last error, if it had one, and how many tries that took."""
        processor, self.errors = self.processor, 0
        try:
            processor.on_batch_start(slot)
            outcome = self._keyed_pass(slot, failure) if self.has_key else self._keyless_pass(slot)
        except (*_STOPS, Paused):
            raise
        except Exception as error:
            self._report(error, None, slot)
            return error, 1
        self._call_hook(lambda: processor.on_batch_complete(slot))
        return outcome

    def _check_for_stop(self) -> None:
        if self.signal.reason:
            raise Aborted(self.signal.reason)
        if self.lock.paused:
            raise Paused

    def _process(self, item: Any, slot: Slot) -> Exception | None:
        try:
            self.processor.process(item, slot)
        except _STOPS:
            raise
        except Exception as error:
            self._report(error, item, slot)
            return error
        slot.processed += 1
        return None

    def _count(self, slot: Slot) -> None:
        if slot.cycle_number == self.progress.cycle_number:
            self.progress.processed = slot.processed

    def _keyed_items(self, slot: Slot, suspects: list[str]) -> Iterator[tuple[bytes, Any]]:
        last = {}
        for item in self.processor.fetch(slot):
            key = item_key(self.processor.key(item))
            if suspects and key.hex() in suspects:
                last[key] = item
            else:
                yield key, item
        yield from sorted(last.items(), key=lambda pair: suspects.index(pair[0].hex()))

    def _keyed_pass(self, slot: Slot, failure: Failure) -> tuple[Exception | None, int]:
        label, last_error = failure.label, None
        done, save_at = self.lock.done_keys(label), time.monotonic() + SAVE_SECONDS
        fresh: list[bytes] = []
        try:
            for key, item in self._keyed_items(slot, failure.suspects):
                self._check_for_stop()
                if key in done:
                    continue
                if failure.has_died:
                    self.progress.item_under_way = key.hex()
                    self.lock.save(self.progress, label=label, done=fresh)
                    fresh = []
                error = self._process(item, slot)
                if error:
                    last_error = error
                else:
                    done.add(key)
                    fresh.append(key)
                    self.keys_done += 1
                if len(fresh) >= SAVE_KEYS or time.monotonic() >= save_at:
                    self._count(slot)
                    self.lock.save(self.progress, label=label, done=fresh)
                    fresh, save_at = [], time.monotonic() + SAVE_SECONDS
        finally:
            self._count(slot)
            self.lock.save(self.progress, label=label, done=fresh)
        return last_error, 1

    def _keyless_pass(self, slot: Slot) -> tuple[Exception | None, int]:
        """A later pass could not tell the failed items from the rest, so they get their retries now."""
        items, last_error = self.processor.fetch(slot), None
        for tries in range(RETRIES + 1):
            if tries:
                self.signal.wait(min(self.timetable.every / 20_000, 1) * tries)
            failed, last_error, save_at = [], None, time.monotonic() + 1
            for item in items:
                self._check_for_stop()
                error = self._process(item, slot)
                if error:
                    failed.append(item)
                    last_error = error
                if time.monotonic() >= save_at:
                    self.lock.save(self.progress)
                    save_at = time.monotonic() + 1
            items = failed
            if not failed:
                break
        self._count(slot)
        return last_error, RETRIES + 1
