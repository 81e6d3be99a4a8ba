"""Starting tasks that wait in the broker: by the weight of their queues, and only if ``admit`` lets them."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import TYPE_CHECKING, Any

from kombu.exceptions import OperationalError

from ...rules.shares import Shares
from ...store import work
from ...store.link import Call
from ...store.removal import Ending
from ...store.work import Grant
from ..endings import announce
from ..filing import DEFERRED, JOB, timestamp
from .chores import RETRY_SECONDS
from .holding import Delivery, Holding
from .ledger import Page
from .runs import Run

if TYPE_CHECKING:
    from .node import Node

PAGE = 50
POLL_SECONDS = 0.1


class BrokerSource:
    def __init__(self, node: Node) -> None:
        runtime = node.runtime
        self._node, self._ledger, self._settings = node, node.ledger, runtime.settings
        self._shares = Shares(runtime.settings.scheduling)
        self._holding = Holding(runtime.longest_countdown)
        self._arrivals: deque[Delivery] = deque()
        self._outbound: deque[Delivery] = deque()
        self._tickets = itertools.count()
        self._poll_at = self._not_before = 0.0
        self._changed = False

    def receive(self, delivery: Delivery) -> None:
        """Takes a message that has a job. Any thread may call it."""
        headers = delivery.message.headers
        # For a message that a limit sent back, Redis says how long is left.
        eta = None if DEFERRED in headers else timestamp("eta", headers.get("eta"))
        delivery.due = 0 if eta is None else time.monotonic() + eta - time.time()
        self._arrivals.append(delivery)
        self._node.dispatcher.wake()

    def reconsider(self) -> None:
        self._changed = True
        self._node.dispatcher.pump.poke()

    def give_back(self) -> None:
        """Returns to the broker every message that has not started."""
        self._sort_arrivals()
        for delivery in self._holding.drain():
            self._node.intake.reject(delivery.message, requeue=True)

    def has_work(self) -> bool:
        return bool(self._arrivals) or any(self._holding.ready.values())

    @property
    def _gather_until(self) -> float:
        return self._node.dispatcher.occupancy.gather_until if self._node.runtime.in_broker else 0

    def will_settle(self, free: int) -> bool:
        now = time.monotonic()
        return now < self._gather_until or (free > 0 and self.has_work() and now >= self._not_before)

    def _offer_at(self, free: int) -> float:
        """While tasks are tiny, a call to Redis waits for a message for each free slot."""
        ready = len(self._arrivals) + sum(map(len, self._holding.ready.values()))
        return max(self._not_before, self._gather_until if ready < min(free, PAGE) else 0)

    def due_at(self, free: int) -> float:
        if self._outbound:
            return self._not_before
        if free and self.has_work():
            return self._offer_at(free)
        if self._ledger.unsettled and time.monotonic() < self._gather_until:
            return self._gather_until
        polls = free and self._node.dispatcher.active and self._clogged()
        return max(min(self._holding.next_at(), self._poll_at if polls else math.inf), self._not_before)

    def flush(self) -> None:
        while self._outbound:
            self._publish_outbound()

    def _sort_arrivals(self) -> None:
        while self._arrivals:
            delivery = self._arrivals.popleft()
            self._shares.weigh(delivery.queue, "", self._settings.broker_queue_weight(delivery.queue))
            self._holding.add(delivery)

    def fill(self, free: int) -> None:
        if not self._node.runtime.in_broker or time.monotonic() < self._not_before:
            return
        try:
            self._sort_arrivals()
            if free and time.monotonic() >= self._poll_at:
                self._poll()
            if self._changed:
                self._changed = False
                self._holding.reconsider()
            self._outbound += self._holding.advance()
            if free and time.monotonic() >= self._offer_at(free):
                self._offer(free)
            self._publish_outbound()
        except OperationalError:
            self._not_before = time.monotonic() + RETRY_SECONDS
            raise

    def _clogged(self) -> list[str]:
        """Queues whose prefetch is taken up by messages that are waiting out a countdown."""
        holding, half = self._holding, self._node.intake.prefetch / 2
        return [name for name, count in holding.waiting.items() if count >= half and not holding.ready[name]]

    def _poll(self) -> None:
        # A consumer's prefetch cannot be raised on a quorum queue, but basic_get is not held to it.
        got = [self._holding.has_room and self._node.intake.get(name, PAGE) for name in self._clogged()]
        self._sort_arrivals()
        self._poll_at = 0 if PAGE in got else time.monotonic() + POLL_SECONDS

    def _pick(self, free: int) -> list[tuple[Delivery, float]]:
        ready = self._holding.ready
        picked: list[tuple[Delivery, float]] = []
        while len(picked) < min(free, PAGE):
            names = [name for name, queue in ready.items() if queue]
            if not names:
                self._shares.forgive()
                break
            delivery = ready[self._shares.next_of(names)].popleft()
            # It keeps its ticket through a failed call, so that a lost reply charges nothing twice.
            delivery.ticket = delivery.ticket or f"b{next(self._tickets)}"
            self._ledger.held[delivery.ticket] = None
            picked.append((delivery, self._shares.charge(delivery.queue)))
        return picked

    def _offer(self, free: int) -> None:
        node, picked = self._node, self._pick(free)
        if not picked:
            return
        page = self._ledger.next_page()
        call = work.start(
            node.runtime.link,
            worker=node.id,
            policy=node.policy.digest,
            longest=self._holding.longest,
            offers=[(str(each.job), str(each.message.headers["id"]), str(each.ticket)) for each, _ in picked],
            settlements=[settlement for settlement, _ in page],
        )
        node.dispatcher.flight.send(call, len(picked), partial(self._take, call, picked, page))

    def _take(self, call: Call, picked: list[tuple[Delivery, float]], page: Page) -> None:
        node = self._node
        try:
            with self._ledger.settling(page):
                answers, news = work.answers(call)
        except OperationalError:
            self._not_before = time.monotonic() + RETRY_SECONDS
            for delivery, _ in reversed(picked):
                self._holding.ready[delivery.queue].appendleft(delivery)
            raise
        node.tell(news)
        for (delivery, estimate), (answer, *details) in zip(picked, answers, strict=True):
            job, ticket, delivery.ticket = str(delivery.job), str(delivery.ticket), None
            if answer == "run":
                grant = Grant(node.id, job, ticket, *details)
                node.dispatcher.granted.append(partial(self._run, delivery, grant, estimate))
            else:
                del self._ledger.held[ticket]
                self._shares.correct(delivery.queue, estimate, None)
                self._set_aside(delivery, answer, details)

    def _set_aside(self, delivery: Delivery, answer: str, details: list[Any]) -> None:
        message = delivery.message
        if answer == "keep":
            delivery.due = time.monotonic() + details[0] / 1000
            self._holding.add(delivery)
        elif answer == "later":
            queue, tier, countdown = details
            eta = datetime.now(timezone.utc) + timedelta(milliseconds=countdown)
            delivery.destination = self._settings.tier_queue(queue, tier)
            first_eta = message.headers.get(DEFERRED, message.headers.get("eta"))
            delivery.new_headers = {"eta": eta.isoformat(), DEFERRED: first_eta or ""}
            self._outbound.append(delivery)
        elif answer == "file":
            self._node.adoption.add(delivery)
        elif answer == "cancelled":
            self._cancel(message, details[0] if details else "revoked", False)
        else:
            self._node.intake.ack(message)

    def _cancel(self, message: Any, verdict: str, detail: Any) -> None:
        ending = Ending("", message.headers["id"], message.headers["task"], verdict, detail, b"")

        def write() -> None:
            announce(self._node.app, ending, message, self._node.send_event)
            self._node.intake.ack(message)

        self._node.clerk.add(write)

    def _publish_outbound(self) -> None:
        """The old copy is acknowledged only once the broker has the new one."""
        for _ in range(PAGE):
            try:
                delivery = self._outbound.popleft()
            except IndexError:
                return
            try:
                headers = {**delivery.new_headers, JOB: delivery.job}
                self._node.intake.publish(delivery.message, delivery.destination or delivery.queue, headers)
            except BaseException:
                self._outbound.appendleft(delivery)
                raise
            self._node.intake.ack(delivery.message)

    def _run(self, delivery: Delivery, grant: Grant, estimate: float) -> None:
        node, message = self._node, delivery.message
        try:
            request = node.launchers[message.headers["task"]].request(
                message,
                grant.queue,
                ack=lambda *_: node.intake.ack(message),
                reject=lambda _logger, _errors, requeue: node.intake.reject(message, requeue=requeue),
            )
        except Exception as error:
            node.fail(message, error, then=partial(node.intake.ack, message))
            self._ledger.settle(grant, "failed")
            return
        node.launch(Run(node, grant, request, partial(self._finish, delivery), estimate))

    def _finish(self, delivery: Delivery, run: Run, outcome: str, detail: Any, runtime: float) -> None:
        self._shares.correct(delivery.queue, run.estimate, runtime)
        then = None
        if outcome == "cancelled":
            then = partial(self._cancel, delivery.message, "revoked", detail)
        elif outcome in ("returned", "retry_after") and not self._is_requeued(run):
            then = partial(self._send_round_again, delivery)
        self._ledger.settle(run.grant, outcome, detail, runtime, then)

    @staticmethod
    def _is_requeued(run: Run) -> bool:
        """With ``acks_late``, the broker itself brings back a task that raised ``Reject``."""
        return bool(run.request.task.acks_late and run.request.acknowledged)

    def _send_round_again(self, delivery: Delivery) -> None:
        self._outbound.append(delivery)
        self._node.dispatcher.wake()
