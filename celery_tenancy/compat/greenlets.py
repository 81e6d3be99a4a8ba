"""Running an asyncio loop in one greenlet."""

from __future__ import annotations

import asyncio
import sys
from typing import Any


def keep_to_this_greenlet(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio marks a whole thread as running a loop and a task, and gevent runs every task on that one thread."""
    greenlet = sys.modules["greenlet"]
    own = greenlet.getcurrent()
    task: Any = None

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        nonlocal task
        if greenlets[0] is own:
            if task := asyncio.current_task(loop):
                asyncio._leave_task(loop, task)
            asyncio._set_running_loop(None)
        if earlier:
            earlier(event, greenlets)
        if greenlets[1] is own:
            asyncio._set_running_loop(loop)
            if task:
                asyncio._enter_task(loop, task)

    earlier = greenlet.settrace(on_switch)
