"""The base class of slot processors."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from ..rules.errors import ConfigurationError
from ..rules.plans import Plan
from ..rules.slots import Slot, Timetable, timetable
from ..rules.text import Duration, whole_number
from .slot_runs import SlotRun
from .tasks import AbortableTask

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
    def make_plan(cls, name: str) -> Plan:
        cls.timetable()
        cls.catch_up = whole_number(f"{name}: catch_up", cls.catch_up)
        for method, parameters in (("fetch", "self, slot"), ("process", "self, item, slot")):
            if getattr(cls, method) is getattr(SlotProcessor, method) or inspect.iscoroutinefunction(
                getattr(cls, method)
            ):
                raise ConfigurationError(f"{name} has no {method} method. Add: def {method}({parameters}): ...")
        return super().make_plan(name)

    @classmethod
    def timetable(cls) -> Timetable:
        return timetable(cls.name or cls.__name__, cls.cycle, cls.every)

    @property
    def tick_interval(self) -> float:
        # Twice a slot, or a tick that came a moment early would leave its slot a whole period late.
        return min(self.timetable().every / 2000, LONGEST_TICK_INTERVAL)

    @property
    def has_key(self) -> bool:
        return type(self).key is not SlotProcessor.key

    def run(self) -> None:
        """One tick: runs the slots that are due, unless another run is under way."""
        SlotRun(self).tick()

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


def processors_of(app: Any) -> dict[str, SlotProcessor]:
    return {name: task for name, task in sorted(app.tasks.items()) if isinstance(task, SlotProcessor)}
