"""The base class of slot processors."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from ..model.errors import ConfigurationError
from ..model.slots import Slot, Timetable, timetable
from ..model.text import Duration, whole_number
from ..tasks.base import AbortableTask
from .tick import Tick

LONGEST_TICK_INTERVAL = 30


class SlotProcessor(AbortableTask):
    """Spreads a big job over a cycle. Register it with the app, and beat drives it.

    Define ``fetch(slot)`` and ``process(item, slot)``, and ``key(item)`` so that a slot can resume without repeats.
    """

    cycle: str | Duration = "day"
    every: Duration = 300
    run_once: bool = False
    #: The most slots that one tick runs.
    catch_up: int = 3

    ignore_result = True
    # A tick must not wait behind a flood of tasks that have no tenant.
    priority = 0

    @classmethod
    def on_bound(cls, app: Any) -> None:
        name = cls.name or cls.__name__
        timetable_of(cls)
        cls.catch_up = whole_number(f"{name}: catch_up", cls.catch_up)
        for method, parameters in (("fetch", "self, slot"), ("process", "self, item, slot")):
            own = getattr(cls, method)
            if own is getattr(SlotProcessor, method) or inspect.iscoroutinefunction(own):
                raise ConfigurationError(f"{name} has no {method} method. Add: def {method}({parameters}): ...")
        super().on_bound(app)

    def run(self) -> None:
        """One tick: runs the slots that are due, unless another run is under way."""
        Tick(self, timetable_of(self), has_key=type(self).key is not SlotProcessor.key).run()

    def fetch(self, slot: Slot) -> Iterable[Any]:
        """The slot's items. They are read one at a time."""
        return ()

    def process(self, item: Any, slot: Slot) -> None:
        """Does the work for one item."""

    def key(self, item: Any) -> object:
        """Text, bytes, an integer, a UUID or a tuple of them, which tells this item from the others."""

    def should_stop(self, slot: Slot) -> bool:
        """Asked before and after each slot. True finishes the processor until it is reset."""
        return False

    def on_batch_start(self, slot: Slot) -> None:
        """Called before each pass over a slot's items."""

    def on_batch_complete(self, slot: Slot) -> None:
        """Called after each pass that reached the end of a slot's items."""

    def on_error(self, exc: Exception, item: Any, slot: Slot) -> None:
        """Called when ``process`` raises. ``item`` is None if ``fetch`` or a hook raised."""

    def on_complete(self, slot: Slot) -> None:
        """Called once, when a ``run_once`` pass ends or ``should_stop`` says so."""


def timetable_of(processor: SlotProcessor | type[SlotProcessor]) -> Timetable:
    return timetable(processor.name or "A slot processor", processor.cycle, processor.every)


def tick_interval(processor: SlotProcessor) -> float:
    # Twice a slot, or a tick that came a moment early would leave its slot a whole period late.
    return min(timetable_of(processor).every / 2000, LONGEST_TICK_INTERVAL)


def processors_of(app: Any) -> dict[str, SlotProcessor]:
    return {name: task for name, task in sorted(app.tasks.items()) if isinstance(task, SlotProcessor)}
