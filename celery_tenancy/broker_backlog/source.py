"""Starting tasks that wait in the broker: by the weight of their queues, and only if ``admit`` lets them."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections import deque
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any

from celery.worker import state
from kombu.exceptions import OperationalError

from ..control.results import Revoked
from ..model.outcomes import Failed, Returned, Unstarted
from ..model.scopes import Scope
from ..model.settings import Settings
from ..sending.backlog import DEFERRED, JOB, REDELIVERED, Backlog, timestamp
from ..store import removal, work
from ..store.connection import Call
from ..store.retries import endlessly
from ..store.work import Grant, Registration, Settlement
from ..worker.attempts import Ledger, Page
from ..worker.dispatcher import Dispatcher
from ..worker.housekeeper import Housekeeper
from ..worker.intake import Intake
from ..worker.launcher import Launcher
from ..worker.occupancy import LATEST_SECONDS, Early, Queued
from ..worker.routine import RETRY_SECONDS
from .holding import Delivery, Holding
from .messages import BrokerAdoption, BrokerAttempt, SideChannel
from .shares import Shares

logger = logging.getLogger(__name__)

PAGE = 50
#: Fewer are not worth a call of their own.
FEWEST_AHEAD = 8
#: A queue that has delivered a message within this time is taken to have more.
SUPPLY_SECONDS = 0.25
POLL_SECONDS, SWEEP_SECONDS = 0.1, 60


class BrokerSource:
    def __init__(
        self,
        backlog: Backlog,
        settings: Settings,
        worker: Registration,
        *,
        dispatcher: Dispatcher,
        ledger: Ledger,
        launcher: Launcher,
        housekeeper: Housekeeper,
        intake: Intake,
    ):
        self._store, self._queues, self._worker, self._intake = backlog.store, backlog.queues, worker, intake
        self._dispatcher, self._ledger, self._launcher, self._housekeeper = dispatcher, ledger, launcher, housekeeper
        self.side = SideChannel(backlog.app, backlog.queues, intake)
        self.adoption = BrokerAdoption(backlog, intake, housekeeper, self.receive)
        self._shares = Shares(settings.scheduling)
        # Well under the time after which the broker takes a message back.
        visibility = backlog.app.conf.broker_transport_options.get("visibility_timeout") or math.inf
        self._holding = Holding(min(settings.max_countdown, visibility / 4))
        self._arrivals: deque[Delivery] = deque()
        #: Admitted ahead, and not started after all. The last in order comes first.
        self._unstarted: deque[Delivery] = deque()
        self._ahead = dispatcher.ahead
        self._supplied_at: dict[str, float] = {}
        #: The last pick stopped early, and another would too until a message comes or a slot is free.
        self._is_stuck = False
        self._outbound: deque[Delivery] = deque()
        self._tickets = itertools.count()
        self._poll_at = self._not_before = 0.0
        self._sweep_at = time.monotonic() + SWEEP_SECONDS
        self._changed = False

    def receive(self, message: Any) -> None:
        """Takes a message that has a job. Any thread may call it."""
        headers, delivery = message.headers, Delivery(message, message.tenancy_queue)
        # For a message that a limit sent back, Redis says how long is left.
        eta = None if DEFERRED in headers else timestamp("eta", headers.get("eta"))
        delivery.due = 0 if eta is None else time.monotonic() + eta - time.time()
        self._arrivals.append(delivery)
        self._dispatcher.wake()

    def reconsider(self) -> None:
        self._changed = True
        self._dispatcher.pump.poke()

    def give_back(self) -> None:
        """Returns to the broker every message that has not started."""
        self._sort_arrivals()
        for delivery in self._without_tickets(self._holding.drain()):
            self._intake.reject(delivery.message, requeue=True)

    def _without_tickets(self, deliveries: list[Delivery]) -> list[Delivery]:
        """These are leaving the worker. One whose offer got no reply may have been admitted all the same."""
        for delivery in deliveries:
            if delivery.ticket:
                grant = Grant(
                    self._worker.id, delivery.message.headers[JOB], delivery.ticket, delivery.queue, "", "", 0
                )
                delivery.ticket = None
                self._ledger.settle(grant, Returned())
        return deliveries

    def return_aborted(self) -> None:
        """For when Redis cannot be told. An aborted task may be acknowledged already, so no lease brings it back."""
        self._ledger.write_off()
        pauses = endlessly()
        while True:
            try:
                return self.flush()
            except OperationalError as error:
                # Only a cold shutdown does not wait.
                if state.should_terminate is not None:
                    return logger.error("Neither the broker nor Redis took back the tasks that were stopped. %s", error)
            time.sleep(next(pauses))

    def has_work(self) -> bool:
        return bool(self._arrivals or self._unstarted) or any(self._holding.ready.values())

    @property
    def _gather_until(self) -> float:
        return self._dispatcher.occupancy.gather_until

    def will_settle(self, free: int) -> bool:
        now = time.monotonic()
        if now < self._gather_until or (self._ahead.claims and not self._ledger.is_urgent):
            return True
        return free > 0 and self.has_work() and now >= self._not_before

    def _offer_at(self, free: int) -> float:
        """While tasks are tiny, a call to Redis waits for a message for each free slot."""
        dispatcher = self._dispatcher
        if not (free or (self._ahead.claims and dispatcher.can_overlap and not self._is_stuck)):
            return math.inf
        ready = len(self._arrivals) + len(self._unstarted) + sum(map(len, self._holding.ready.values()))
        if not free:
            return self._not_before if min(ready, dispatcher.room_ahead(self)) >= FEWEST_AHEAD else math.inf
        return max(self._not_before, self._gather_until if ready < min(free, PAGE) else 0) if ready else math.inf

    def due_at(self, free: int) -> float:
        if self._outbound:
            return self._not_before
        if (offer_at := self._offer_at(free)) < math.inf:
            return offer_at
        if self._ledger.unsettled and time.monotonic() < self._gather_until:
            return self._gather_until
        polls = free and self._dispatcher.active and self._clogged()
        return max(min(self._holding.next_at(), self._poll_at if polls else math.inf), self._not_before)

    def flush(self) -> None:
        try:
            while self._outbound:
                self._publish_outbound()
        except OperationalError:
            while self._outbound:
                # The broker itself brings back what was never acknowledged.
                if self._outbound[0].message.acknowledged:
                    self.adoption.keep_in_redis(self._outbound[0].message)
                self._outbound.popleft()

    def _weight_of(self, queue: str) -> float:
        tier = self._queues.tier_of_suffix(queue)
        return sum(each.weight for each in self._queues.tiers.values() if each.queue == queue) or (
            tier.weight if tier else 1
        )

    def _sort_arrivals(self) -> None:
        while self._unstarted:
            delivery = self._unstarted.popleft()
            self._holding.ready[delivery.queue].appendleft(delivery)
        while self._arrivals:
            delivery = self._arrivals.popleft()
            self._shares.weigh(delivery.queue, self._weight_of(delivery.queue))
            self._holding.add(delivery)
            self._supplied_at[delivery.queue], self._is_stuck = time.monotonic(), False

    def fill(self, free: int) -> None:
        if time.monotonic() < self._not_before:
            return
        try:
            self._sort_arrivals()
            if time.monotonic() >= self._sweep_at:
                self._sweep_at = time.monotonic() + SWEEP_SECONDS
                self._housekeeper.add(self._forget_lost_messages)
            if free and time.monotonic() >= self._poll_at:
                self._poll()
            if self._changed:
                self._changed = False
                self._holding.reconsider()
            self._outbound += self._without_tickets(self._holding.advance())
            if time.monotonic() >= self._offer_at(free):
                self._offer(free)
            self._publish_outbound()
        except OperationalError:
            self._not_before = time.monotonic() + RETRY_SECONDS
            raise

    def _clogged(self) -> list[str]:
        """Queues whose prefetch is taken up by messages that are waiting out a countdown."""
        holding, half = self._holding, self._intake.prefetch / 2
        return [name for name, count in holding.waiting.items() if count >= half and not holding.ready[name]]

    def _poll(self) -> None:
        # A consumer's prefetch cannot be raised on a quorum queue, but basic_get is not held to it.
        got = [self._holding.has_room and self.side.get(name, PAGE) for name in self._clogged()]
        self._sort_arrivals()
        self._poll_at = 0 if PAGE in got else time.monotonic() + POLL_SECONDS

    def _position(self, queue: str) -> int:
        base, order = self._queues.base(queue), self._worker.queues
        return order.index(base) if base in order else len(order)

    def _pick(self, free: int, ahead: int) -> list[tuple[Delivery, float]]:
        ready = self._holding.ready
        picked: list[tuple[Delivery, float]] = []
        self._is_stuck = False
        supplying = {name for name, at in self._supplied_at.items() if time.monotonic() - at < SUPPLY_SECONDS}
        while len(picked) < min(free + ahead, PAGE):
            # What one queue has prefetched must not go ahead of what another is about to get.
            awaited = supplying if len(picked) >= free else ()
            names = [name for name, queue in ready.items() if queue or name in awaited]
            if not names:
                if len(picked) < free:
                    self._shares.forgive()
                break
            if self._queues.strict_order:
                first = min(map(self._position, names))
                names = [name for name in names if self._position(name) == first]
            queue = ready[self._shares.next_of(names)]
            # A lost reply may have admitted one with a ticket to start at once.
            if not queue or (queue[0].ticket and len(picked) >= free):
                self._is_stuck = True
                break
            delivery = queue.popleft()
            # It keeps its ticket through a failed call, so that a lost reply charges nothing twice.
            delivery.ticket = delivery.ticket or f"b{next(self._tickets)}"
            self._ledger.held[delivery.ticket] = None
            picked.append((delivery, self._shares.charge(delivery.queue)))
        return picked

    def _offer(self, free: int) -> None:
        self._ahead.note_call()
        self._sort_arrivals()
        page = self._ledger.next_page()
        picked = [] if self._ledger.has_unstarted else self._pick(free, self._dispatcher.room_ahead(self))
        if not (picked or page):
            return
        call = work.start(
            self._store,
            worker=self._worker,
            longest=self._holding.longest,
            offers=[
                (each.message.headers[JOB], str(each.message.headers["id"]), str(each.ticket)) for each, _ in picked
            ],
            slots=free,
            settlements=[settlement for settlement, _ in page],
        )
        self._dispatcher.pending.send(call, min(len(picked), free), partial(self._take, call, picked, page))

    def _take(self, call: Call, picked: list[tuple[Delivery, float]], page: Page) -> None:
        try:
            with self._ledger.settling(page):
                answers, heard = work.answers(call)
        except OperationalError:
            self._not_before = time.monotonic() + RETRY_SECONDS
            for delivery, _ in reversed(picked):
                self._holding.ready[delivery.queue].appendleft(delivery)
            raise
        self._housekeeper.announce(heard)
        late_at, capacity = time.monotonic() + LATEST_SECONDS, self._dispatcher.occupancy.capacity
        early, waiting = [], []
        for (delivery, estimate), (answer, *details) in zip(picked, answers, strict=True):
            job, ticket, delivery.ticket = delivery.message.headers[JOB], str(delivery.ticket), None
            if answer in ("run", "ahead"):
                admitted = delivery, Grant(self._worker.id, job, ticket, *details), estimate
                start = partial(self._run, *admitted, answer == "ahead")
                if answer == "run":
                    self._dispatcher.granted.append(start)
                else:
                    # Here the queues take turns, not the tenants.
                    early.append(Early("", capacity, late_at, start, partial(self._take_back, *admitted)))
            else:
                del self._ledger.held[ticket]
                self._shares.correct(delivery.queue, estimate, None)
                waiting.append(delivery) if answer == "wait" else self._set_aside(delivery, answer, details)
        if waiting:
            self._unstarted += reversed(waiting)
            self._ahead.pause()
        self._ahead.receive([early])

    def _take_back(self, delivery: Delivery, grant: Grant, estimate: float) -> None:
        self._ledger.settle(grant, Unstarted())
        self._note_end(delivery, estimate, Settlement(grant.job, grant.ticket, Unstarted()))

    def _note_end(self, delivery: Delivery, estimate: float, ended: Settlement) -> None:
        if type(ended.outcome) is Unstarted:
            self._shares.correct(delivery.queue, estimate, None)
            self._unstarted.append(delivery)
        else:
            self._shares.correct(delivery.queue, estimate, ended.runtime or 0)
        self._ahead.note_end(ended.outcome)

    def _set_aside(self, delivery: Delivery, answer: str, details: list[Any]) -> None:
        message = delivery.message
        if answer == "keep":
            delivery.due = time.monotonic() + details[0] / 1000
            self._holding.add(delivery)
        elif answer == "later":
            queue, tier, countdown = details
            eta = datetime.now(timezone.utc) + timedelta(milliseconds=countdown)
            delivery.destination = self._queues.for_tier(queue, tier)
            first_eta = message.headers.get(DEFERRED, message.headers.get("eta"))
            delivery.new_headers = {"eta": eta.isoformat(), DEFERRED: first_eta or ""}
            self._outbound.append(delivery)
        elif answer == "file":
            self.adoption.file_again(message)
        elif answer == "cancelled":
            self._conclude(message, Revoked(expired="expired" in details))
        else:
            self._intake.ack(message)

    def _conclude(self, message: Any, error: Exception) -> None:
        self._housekeeper.conclude(message, error)
        self._housekeeper.add(partial(self._intake.ack, message))

    def _forget_lost_messages(self) -> None:
        """The broker drops a message without a word when it expires or is purged. Its job would count for ever."""
        for queue in filter(self.side.is_empty, self._worker.queues):
            removal.evict(self._store, Scope(queue=queue), "forget")

    def _publish_outbound(self) -> None:
        """The old copy is acknowledged only once the broker has the new one."""
        for _ in range(PAGE):
            try:
                delivery = self._outbound.popleft()
            except IndexError:
                return
            if delivery.message.delivery_info.get("redelivered"):
                delivery.new_headers[REDELIVERED] = True
            try:
                self.side.publish(delivery.message, delivery.destination or delivery.queue, delivery.new_headers)
            except BaseException:
                self._outbound.appendleft(delivery)
                raise
            self._intake.ack(delivery.message)

    def _run(
        self, delivery: Delivery, grant: Grant, estimate: float, is_ahead: bool, queued: Queued | None = None
    ) -> None:
        message = delivery.message
        headers = {name: value for name, value in message.headers.items() if name not in (JOB, DEFERRED, REDELIVERED)}
        if REDELIVERED in message.headers:
            message.delivery_info["redelivered"] = True
        headers["eta"] = message.headers.get(DEFERRED, headers.get("eta")) or None
        try:
            request = self._launcher.request(
                message,
                headers,
                grant.queue,
                ack=lambda *_: self._intake.ack(message),
                reject=lambda _logger, _errors, requeue: self._intake.reject(message, requeue=requeue),
            )
        except Exception as error:
            self._conclude(message, error)
            self._ledger.settle(grant, Failed.of(error))
            return
        attempt = BrokerAttempt(self._ledger, grant, request, estimate, partial(self._note_end, delivery, estimate))
        attempt.is_ahead, attempt.queued = is_ahead, queued
        attempt.conclude, attempt.send_again = partial(self._conclude, message), partial(self._send_again, delivery)
        self._launcher.launch(attempt)

    def _send_again(self, delivery: Delivery) -> None:
        delivery.new_headers[REDELIVERED] = True
        self._outbound.append(delivery)
        self._dispatcher.wake()
