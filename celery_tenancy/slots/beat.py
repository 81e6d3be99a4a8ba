"""Beat's ticks for slot processors.

They ride on the scheduler's own ``tick`` and are not schedule entries. So they work with any scheduler,
go out as soon as beat starts, and leave nothing in its database when a processor is removed.
"""

from __future__ import annotations

import logging
import time
from typing import Any

from ..app.extension import extension_of
from ..model.reports import TaskState
from ..store import reports
from .processor import SlotProcessor, processors_of, tick_interval

logger = logging.getLogger(__name__)


def _send_tick(processor: SlotProcessor, last_id: str | None) -> str | None:
    """Returns the id of the tick that now waits. One is enough, so none pile up while the workers are busy."""
    try:
        last = last_id and reports.status(extension_of(processor.app).store, last_id)
        return last_id if last and last.state == TaskState.PENDING else str(processor.apply_async().id)
    except Exception as error:
        logger.error("Cannot send a tick to the slot processor %s: %r", processor.name, error)
        return last_id


def drive_slot_processors(sender: Any, **_: object) -> None:
    due = dict.fromkeys(processors_of(sender.app).values(), 0.0)
    if not due:
        return
    scheduler = sender.scheduler
    own_tick = scheduler.tick
    last_ids: dict[SlotProcessor, str | None] = dict.fromkeys(due)

    def tick(*args: Any, **options: Any) -> float:
        pause = own_tick(*args, **options)
        for processor, at in due.items():
            if at <= time.monotonic():
                due[processor] = time.monotonic() + tick_interval(processor)
                last_ids[processor] = _send_tick(processor, last_ids[processor])
        return float(min(pause or 0, max(min(due.values()) - time.monotonic(), 0)))

    scheduler.tick = tick
