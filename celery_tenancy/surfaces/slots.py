"""The part of ``Tenancy`` that shows and steers slot processors."""

from __future__ import annotations

from typing import Any

from ..model.errors import NotFound
from ..model.reports import SlotFailure, SlotInfo
from ..model.slots import Failure
from ..model.slots import Progress as SlotProgress
from ..model.text import choose
from ..slots.processor import SlotProcessor, processors_of, timetable_of
from ..store import reports, slots
from .operator import Operator


class SlotControls(Operator):
    def _take(self, processor: Any) -> str:
        """Returns its name. From now on the previous release's workers leave it alone."""
        name = choose("Slot processor", getattr(processor, "name", processor), processors_of(self.app), NotFound)
        self._upgrade.take_processor(name)
        return name

    def slots(self) -> list[SlotInfo]:
        """The progress and failures of each slot processor."""
        now = reports.now(self._store)
        return [_slot_info(each, self._upgrade.slot_state(name), now) for name, each in processors_of(self.app).items()]

    def pause_slots(self, name: Any) -> None:
        """Stops a slot processor after the item that is under way."""
        name = self._take(name)
        slots.set_paused(self._store, name, True)
        self._log("pause_slots", name=name)

    def resume_slots(self, name: Any) -> None:
        """Lets a paused slot processor go on at its next tick."""
        name = self._take(name)
        slots.set_paused(self._store, name, False)
        self._log("resume_slots", name=name)

    def reset_slots(self, name: Any) -> None:
        """The processor starts again from slot 0 at its next tick, even if it had finished."""
        name = self._take(name)
        slots.reset(self._store, name)
        self._log("reset_slots", name=name)

    def retry_slots(self, name: Any, index: int | None = None) -> int:
        """Has the next tick try one failed slot again, or all of them. Returns how many."""
        name = self._take(name)
        progress = slots.read(self._store, name).progress
        failures = [each for each in (progress.failed if progress else ()) if index in (None, each.index)]
        if failures:
            slots.ask_to_retry(self._store, name, failures)
            self._log("retry_slots", name=name, index=index, count=len(failures))
        elif index is not None:
            raise NotFound(f"Slot {index} of {name} has not failed.")
        return len(failures)


def _slot_info(processor: SlotProcessor, state: slots.SlotState, now: int) -> SlotInfo:
    def shown(failures: list[Failure]) -> list[SlotFailure]:
        return [SlotFailure(each.index, each.cycle_number, each.tries, each.error) for each in failures]

    timetable = timetable_of(processor)
    progress = state.progress or SlotProgress(timetable.total, timetable.every, now)
    return SlotInfo(
        name=processor.name,
        index=progress.index,
        total=progress.total,
        cycle_number=progress.cycle_number,
        lag=0 if progress.finished or progress.passed else max(now - progress.due, 0) / 1000,
        processed=progress.processed,
        started=state.progress is not None,
        running=state.running,
        paused=state.paused,
        finished=progress.finished,
        retrying=shown(progress.retrying),
        failed=shown(progress.failed),
        last_tick=None if state.ticked is None else (now - state.ticked) / 1000,
    )
