"""Claiming tasks from the Redis backlog."""

from __future__ import annotations

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import signals
from celery.utils.functional import noop
from kombu.exceptions import OperationalError
from kombu.serialization import prepare_accept_content

from ..model.outcomes import Failed, Refiled, Returned, Unreadable, Unstarted
from ..model.tenants import carried_tenant
from ..sending.backlog import lane_of, rank_of
from ..store import bodies, work
from ..store.connection import Call, Store
from ..store.messages import Envelope
from ..store.work import Claim, Claimed, Registration, Settlement
from .attempts import AttemptHandle, Ledger, Page
from .dispatcher import Dispatcher
from .housekeeper import Housekeeper
from .launcher import Launcher
from .occupancy import LATEST_SECONDS, Early, Queued
from .routine import RETRY_SECONDS

logger = logging.getLogger(__name__)


class RedisSource:
    def __init__(
        self,
        consumer: Any,
        store: Store,
        worker: Registration,
        *,
        dispatcher: Dispatcher,
        ledger: Ledger,
        launcher: Launcher,
        housekeeper: Housekeeper,
        register: Callable[[], None],
    ):
        self._consumer, self._store, self._worker, self._register = consumer, store, worker, register
        self._dispatcher, self._ledger, self._launcher, self._housekeeper = dispatcher, ledger, launcher, housekeeper
        self._accept = prepare_accept_content(consumer.app.conf.accept_content)
        #: Whether another source is about to take the outcomes to Redis, given this many free slots.
        self.settled_elsewhere: Callable[[int], bool] = lambda free: False
        self.on_preemptible: Callable[[], None] = noop
        self._claim_at = self._not_before = 0.0
        self._woken = self._behind = self._asleep = False
        #: What tasks have lately taken, in milliseconds.
        self._estimate = 10.0
        self._ahead = dispatcher.ahead
        #: Redis had all that the last call asked for.
        self._has_more = False

    def wake(self) -> None:
        self._woken = True
        self._dispatcher.wake()

    def has_work(self) -> bool:
        return self._woken or time.monotonic() >= self._claim_at

    def due_at(self, free: int) -> float:
        if self._ahead.claims and not (self._ledger.is_urgent or self._behind or self._asleep):
            runs_low = self._has_more and self._ahead.runs_low and self._dispatcher.can_overlap
            return self._not_before if runs_low else math.inf
        if self._behind or (self._ledger.unsettled and not self.settled_elsewhere(free)):
            return self._not_before
        if free or self._asleep:
            return max(0 if self._woken else self._claim_at, self._not_before)
        return math.inf

    def flush(self) -> None:
        while self._ledger.unsettled or self._asleep:
            page = self._ledger.next_page()
            self._receive(self._ask(0, 0, page), 0, page)

    def fill(self, free: int) -> None:
        if time.monotonic() >= self.due_at(free):
            free, ahead = self._dispatcher.occupancy.portion(free), self._dispatcher.room_ahead(self)
            self._ahead.note_call()
            page = self._ledger.next_page()
            if self._ledger.has_unstarted:
                free = ahead = 0
            call = self._ask(free, ahead, page)
            self._dispatcher.pending.send(call, free, partial(self._take, call, free, ahead, page))

    def _take(self, call: Call, free: int, ahead: int, page: Page) -> None:
        claimed = self._receive(call, free + ahead, page)
        claims, short = claimed.claims, claimed.short
        self._has_more = ahead > 0 and len(claims) >= free + ahead
        if claims:
            self._keep_ahead(claims[:short], claimed.parts)
        if ahead and len(claims) > short:
            self._ahead.pause()
        self._dispatcher.grant_ahead(free - len(claims[short:]))
        for claim in claims[short:]:
            if claim.stale:
                self._start(claim, False)
            else:
                self._dispatcher.granted.append(partial(self._start, claim, False))

    def _keep_ahead(self, claims: list[Claim], parts: dict[str, float]) -> None:
        late_at, capacity = time.monotonic() + LATEST_SECONDS, self._dispatcher.occupancy.capacity
        turns: defaultdict[str, list[Early]] = defaultdict(list)
        for claim in claims:
            tenant = claim.grant.tenant
            # The reply to a resend has no parts.
            width = math.ceil(capacity * parts.get(tenant, 1 / capacity))
            start, give_back = partial(self._start, claim, True), partial(self._ledger.settle, claim.grant, Unstarted())
            turns[tenant].append(Early(tenant, width, late_at, start, give_back))
        self._ahead.receive(turns.values())

    def _ask(self, free: int, ahead: int, page: Page) -> Call:
        self._woken, self._claim_at = False, 0
        serial, settlements = self._ledger.claim_serial, [settlement for settlement, _ in page]
        return work.claim(
            self._store, worker=self._worker, serial=serial, slots=free, ahead=ahead, settlements=settlements
        )

    def _receive(self, call: Call, wanted: int, page: Page) -> Claimed:
        ledger = self._ledger
        try:
            with ledger.settling(page):
                claimed = work.claimed(call, self._worker.id, ledger.claim_serial)
        except OperationalError:
            self._not_before = time.monotonic() + RETRY_SECONDS
            raise
        wait, self._asleep, heard = claimed.wait, claimed.asleep, claimed.announcements
        for claim in claimed.claims:
            ledger.held[claim.grant.ticket] = None
        ledger.claim_serial += wanted > 0
        self._behind = wait == 0
        if wait is None:
            self._claim_at = time.monotonic() + RETRY_SECONDS
            self._register()
        elif self._asleep or wait < work.NEVER:
            self._claim_at = time.monotonic() + wait / 1000
        if any(heard):
            self._housekeeper.announce(heard)
        return claimed

    def _start(self, claim: Claim, is_ahead: bool, queued: Queued | None = None) -> None:
        grant, message = claim.grant, None
        try:
            packed = bodies.read(self._store, claim.body) if claim.body else claim.message
        except OperationalError as error:
            logger.warning("A large message cannot be read, so its task goes back. %s", error)
            self._ledger.settle(grant, Returned())
            return
        try:
            envelope = Envelope.unpack(packed)
            if claim.renamed:
                envelope = bodies.with_id(envelope, claim.renamed)
            message = envelope.as_message(grant.queue, self._accept)
            if claim.stale:
                self._ledger.settle(grant, self._refiled(claim, message))
                return
            message.delivery_info["redelivered"] = claim.redelivered
            request = self._launcher.request(message, message.headers, grant.queue)
        except Exception as error:
            self._reject(claim, message, error)
            return
        if claim.alone:
            self._dispatcher.occupancy.isolate(request)
        attempt = AttemptHandle(self._ledger, grant, request, self._estimate, self._note_end)
        attempt.is_ahead, attempt.queued = is_ahead, queued
        if claim.preemptible:
            self.on_preemptible()
        self._launcher.launch(attempt)

    def _note_end(self, settlement: Settlement) -> None:
        if type(settlement.outcome) is not Unstarted:
            self._estimate += ((settlement.runtime or 0) - self._estimate) / 8
        self._ahead.note_end(settlement.outcome)

    def _reject(self, claim: Claim, message: Any, error: Exception) -> None:
        if message is None:
            logger.critical("The message of job %s cannot be unpacked: %r", claim.grant.job, error)
            self._ledger.settle(claim.grant, Unreadable(repr(error)[:1000]))
            return
        described = (error, message.content_type, message.content_encoding, message.headers["id"])
        logger.critical("Can't decode message body: %r [type:%r encoding:%r id:%r]", *described)
        signals.task_rejected.send(sender=self._consumer, message=message, exc=error)
        self._housekeeper.conclude(message, error)
        self._ledger.settle(claim.grant, Failed.of(error))

    def _refiled(self, claim: Claim, message: Any) -> Refiled:
        plan, (args, kwargs, _) = self._launcher.tasks[message.headers["task"]]._tenancy, message.payload
        tenant, queue = claim.grant.tenant or carried_tenant(message.headers), claim.grant.queue
        priority = rank_of(self._consumer.app, message.properties.get("priority"), queue)
        lane, costs = lane_of(plan, args, kwargs, tenant, tiers=None, queue=queue, priority=priority)
        return Refiled(lane.describe(), costs)
