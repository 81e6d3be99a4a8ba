"""Filling the pool's free slots, in turn with our tasks and ordinary ones."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from celery.concurrency.prefork import TaskPool as PreforkPool
from celery.concurrency.solo import TaskPool as SoloPool
from celery.exceptions import TaskRevokedError
from kombu.exceptions import OperationalError

from ..compat import private
from ..model.errors import FormatError
from ..store.connection import Call
from .children import Children
from .occupancy import LATEST_SECONDS, Ahead, Occupancy
from .routine import Routine
from .solo import BrokerWatch

#: After this, the reply is waited for outright, and so under the socket's timeout.
OVERDUE_SECONDS = 5
#: How often to look whether a child has come up.
CHILD_SECONDS = 0.01


class Source(Protocol):
    """Where our tasks come from."""

    def has_work(self) -> bool: ...

    def fill(self, free: int) -> None:
        """Asks Redis for up to ``free`` tasks, and adds those that it gets to ``Dispatcher.granted``."""

    def due_at(self, free: int) -> float:
        """When, by the monotonic clock, ``fill`` next has something to do."""

    def flush(self) -> None:
        """Reports finished tasks while ``fill`` cannot be called."""


class PendingCall:
    """One call at a time. While Redis works on it, the loop goes on with the pool and the broker."""

    def __init__(self, hub: Any, on_reply: Callable[[], None], *, waits: bool) -> None:
        """``waits`` is for a pool that runs tasks on the loop itself, where one could hold up a reply for long."""
        self._hub, self._on_reply, self._waits = hub, on_reply, waits
        self._take_reply: Callable[[], object] | None = None
        self._socket = -1
        #: The free slots that the call is to fill.
        self.slots = 0
        self.due_at = math.inf

    def __bool__(self) -> bool:
        return self._take_reply is not None

    def send(self, call: Call, slots: int, take_reply: Callable[[], object]) -> None:
        connection = None if self._waits else call.send()
        if connection is None:
            take_reply()
            return
        # With no event loop to watch the socket, the dispatcher's next round waits for the reply.
        self._take_reply, self.slots, self.due_at = take_reply, slots, 0
        if self._hub:
            self._socket, self.due_at = private.socket_of(connection), time.monotonic() + OVERDUE_SECONDS
            self._hub.add_reader(self._socket, self._on_readable)

    def _on_readable(self) -> None:
        if self:
            self.due_at = 0
        self._on_reply()

    def finish(self) -> None:
        take_reply, self._take_reply = self._take_reply, None
        if take_reply:
            self.slots, self.due_at = 0, math.inf
            if self._hub:
                self._hub.remove_reader(self._socket)
            take_reply()


class Dispatcher:
    """No task waits behind another inside the worker, but for a short one, and that only for a moment.

    The loop owns its state. Other threads only ``wake`` it, ``release`` a slot, ``call_soon``, ``flush``, and give back
    what was claimed ``ahead``.
    """

    def __init__(self, consumer: Any) -> None:
        self._pool, self._hub = consumer.pool, consumer.hub
        self.runs_inline = isinstance(self._pool, SoloPool)
        self.has_children = isinstance(self._pool, PreforkPool)
        self.children = Children(consumer) if self.has_children and consumer.hub else None
        #: Counts the rounds in which it could start tasks, for the watchdog.
        self.rounds = 0
        #: They flush in this order, because an outcome that Redis has taken may leave a message to publish.
        self.sources: list[Source] = []
        self._turn = 0
        #: False while the consumer is not running, and from the start of a shutdown.
        self.active = False
        self.occupancy = Occupancy(consumer)
        #: Each starts one task that Redis has granted.
        self.granted: deque[Callable[[], None]] = deque()
        self._ordinary: deque[Any] = deque()
        self._calls: deque[Callable[[], object]] = deque()
        self._odd_slot = 0
        self.ahead = Ahead()
        self._starting: list[str] = []
        #: Whether tasks may wait in a thread pool's queue.
        self.may_queue: Callable[[], bool] = lambda: False
        self._flusher_watches = False
        self.broker_watch = BrokerWatch(consumer)
        holds_up_loop = self.runs_inline and consumer.hub
        pump = partial(self.broker_watch.during, self._pump) if holds_up_loop else self._pump
        self.pump = Routine("The tenancy dispatcher", pump)
        self.pending = PendingCall(consumer.hub, self.pump.run_on_hub, waits=self.runs_inline)
        self.flusher = Routine("The tenancy flusher", self._flush_for_loop)

    @property
    def _vacant(self) -> int:
        taken = len(self.occupancy.busy) + self.pending.slots + len(self.granted)
        return max(self.occupancy.capacity - taken, 0) if self.active else 0

    @property
    def _free(self) -> int:
        """The vacant slots in which a task would start at once."""
        vacant = self._vacant
        if not (vacant and self.children):
            return vacant
        ready = private.idle_children(self._pool)
        if ready == 0 and self.children.can_grow():
            ready = 1
        return max(min(vacant, ready - self.pending.slots - len(self.granted)), 0)

    @property
    def _tenants(self) -> list[str | None]:
        """The tenant of each task that has a slot."""
        return [*self.occupancy.busy.copy().values(), *self._starting]

    @property
    def _is_gathering(self) -> bool:
        if self._ordinary or (self.children and self.ahead.claims):
            return False
        return self.active and self.occupancy.is_gathering(
            self._vacant, len(self.granted), has_ahead=bool(self.ahead.claims)
        )

    def wake(self) -> None:
        if not self._is_gathering:
            self.pump.poke()
        if self._loop_cannot_report:
            self.flusher.poke()

    @property
    def _loop_cannot_report(self) -> bool:
        return not self.active or (self.runs_inline and bool(self.occupancy.busy))

    def _flush_for_loop(self) -> float | None:
        """A flush takes the worker off the idle list, so the loop must ask again if it has come back meanwhile."""
        self._flusher_watches = False
        can_wait = self.active and time.monotonic() < self.ahead.late_at < math.inf
        if self._loop_cannot_report and not can_wait:
            self.flush()
            self.pump.poke()
        elif self.runs_inline and (self.ahead.claims or self.pump.is_working):
            # One of the short tasks may turn out to be long, and hold up the others and the reports.
            self._flusher_watches = True
            return LATEST_SECONDS / 2
        return None

    def call_soon(self, call: Callable[[], object]) -> None:
        """For what must run where the broker's connection is used."""
        self._calls.append(call)
        if not self._is_gathering:
            self.pump.poke()

    def run_calls(self) -> None:
        while self._calls:
            self._calls.popleft()()

    def release(self, request: Any, *_: object) -> None:
        if self.children and self.children.most_tasks and self.active and request in self.occupancy.busy:
            self.children.count_task(request.worker_pid)
        self.occupancy.vacate(request)
        if (
            self.children
            and self.ahead.claims
            and not self._ordinary
            and self._free
            and (early := self.ahead.take(self._tenants))
        ):
            # A child's report comes on the loop, so its next task need not wait for a round.
            early.start()
            if not self.pending and any(source.due_at(0) <= time.monotonic() for source in self.sources):
                self.pump.poke()
        else:
            self.wake()

    def offer(self, request: Any) -> None:
        """Takes the place of Celery's ``on_task_request`` for ordinary tasks."""
        self._ordinary.append(request)
        self.pump.poke()

    def has_room_for_ordinary(self) -> bool:
        ordinary = sum(not hasattr(request, "tenancy_attempt") for request in list(self.occupancy.busy))
        return not self._ordinary and ordinary < self.occupancy.capacity

    def forget_ordinary(self) -> None:
        """The connection is gone, so the broker delivers these again."""
        self._ordinary.clear()

    def flush(self) -> None:
        self.ahead.give_back()
        for source in self.sources:
            source.flush()

    def finish_call(self) -> None:
        """Ends the call that is under way. Once the dispatcher is inactive, what it granted goes back."""
        with contextlib.suppress(OperationalError, FormatError):
            self.pending.finish()
        self.ahead.give_back()
        self._start_granted()

    def _pump(self) -> float:
        self.rounds += self.active
        self.run_calls()
        if not self.active or time.monotonic() >= self.ahead.late_at:
            self.ahead.give_back()
        try:
            if time.monotonic() >= self.pending.due_at:
                self.pending.finish()
            # Before the granted tasks start, so that Redis works meanwhile.
            if not self._is_gathering:
                self._fill()
        finally:
            self._start_granted()
        while (
            self.runs_inline and self.active and not (self._ordinary or self._calls) and (early := self.ahead.take([]))
        ):
            early.start()
        return max(self._due_at() - time.monotonic(), 0)

    def room_ahead(self, asking: Source) -> int:
        """One source's flood must not keep every slot from the other."""
        has_rival = any(source is not asking and source.has_work() for source in self.sources)
        return self.ahead.room if self.active and not has_rival else 0

    @property
    def can_overlap(self) -> bool:
        """Whether tasks that were claimed ahead go on starting while a call fetches the next ones."""
        return not (self.runs_inline or (self.ahead.is_far and not self._hub))

    def grant_ahead(self, most: int) -> None:
        if self.runs_inline and self.ahead.claims and not self._flusher_watches:
            self._flusher_watches = True
            self.flusher.poke()
        if most <= 0:
            return
        # With a slot free, a thread pool's queue is empty.
        self.ahead.queued.clear()
        running = self._tenants
        if self.occupancy.has_threads and time.monotonic() < self.occupancy.gather_until and self.may_queue():
            # Waking the loop for each few tiny tasks would cost a third as much as they do.
            self.granted += self.ahead.take_all(running, most)
        while most > 0 and (early := self.ahead.take(running)):
            self.granted.append(early.start)
            running.append(early.tenant)
            self._starting.append(early.tenant)
            most -= 1

    def _fill(self) -> None:
        if self._ordinary and (share := self._free):
            if self.ahead.claims or any(source.has_work() for source in self.sources):
                self._odd_slot ^= share % 2
                share = (share + self._odd_slot) // 2
            self._start_ordinary(share)
        if self.ahead.claims:
            self.grant_ahead(self._free)
        try:
            for _ in self.sources:
                if not self.pending:
                    # They take turns, or one that is always due would keep the other from ever calling.
                    source = self.sources[self._turn]
                    self._turn = (self._turn + 1) % len(self.sources)
                    source.fill(self._free)
        finally:
            if self._ordinary:
                self._start_ordinary(self._free)

    def _due_at(self) -> float:
        if self._is_gathering:
            return min(self.occupancy.gather_until, self.pending.due_at)
        if self._calls:
            return 0
        free = self._free
        ready_at = 0 if free and self.ahead.claims and self.ahead.first(self._tenants) else self.ahead.late_at
        if self.pending:
            return min(self.pending.due_at, ready_at)
        due_at = min(ready_at, *(source.due_at(free) for source in self.sources))
        if self.children and free < self._vacant and self.children.are_changing(len(self.occupancy.busy)):
            return min(due_at, time.monotonic() + CHILD_SECONDS)
        return due_at

    def _start_granted(self) -> None:
        if self.granted and not self._ordinary:
            # Ours went first for want of an ordinary task, so the next of those does not wait a turn.
            self._odd_slot = 0
        while self.granted:
            self.granted.popleft()()
        self._starting.clear()

    def _start_ordinary(self, most: int) -> None:
        for _ in range(0 if self.occupancy.has_suspect else min(most, len(self._ordinary))):
            request = self._ordinary.popleft()
            release = partial(self.release, request)
            for name in ("on_success", "on_failure", "on_timeout"):
                setattr(request, name, partial(_then, getattr(request, name), name == "on_timeout", release))
            self.occupancy.occupy(request)
            try:
                job = request.execute_using_pool(self._pool)
            except TaskRevokedError:
                job = None
            except BaseException:
                release()
                raise
            if job is None:
                release()
            else:
                private.when_job_exits(job, release)


def _then(
    callback: Callable[..., Any], is_timeout: bool, release: Callable[[], None], *args: Any, **kwargs: Any
) -> Any:
    try:
        return callback(*args, **kwargs)
    finally:
        # After a soft time limit the task still runs.
        if not (is_timeout and kwargs.get("soft", args and args[0])):
            release()
