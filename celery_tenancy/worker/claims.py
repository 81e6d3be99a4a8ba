"""Claiming tasks from the Redis backlog."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import signals
from kombu.exceptions import OperationalError
from kombu.serialization import prepare_accept_content

from ..model.outcomes import Failed, Refiled
from ..model.tenants import carried_tenant
from ..sending.backlog import checked_priority, lane_of
from ..store import work
from ..store.connection import Call, Store
from ..store.messages import Envelope
from ..store.work import Claim, Registration
from .attempts import AttemptHandle, Ledger, Page
from .dispatcher import Dispatcher
from .housekeeper import Housekeeper
from .launcher import Launcher
from .routine import RETRY_SECONDS
from .shares import Shares

logger = logging.getLogger(__name__)


class RedisSource:
    def __init__(
        self,
        consumer: Any,
        store: Store,
        worker: Registration,
        scheduling: str,
        *,
        dispatcher: Dispatcher,
        ledger: Ledger,
        launcher: Launcher,
        housekeeper: Housekeeper,
        register: Callable[[], None],
    ):
        self._consumer, self._store, self._worker, self._register = consumer, store, worker, register
        self._dispatcher, self._ledger, self._launcher, self._housekeeper = dispatcher, ledger, launcher, housekeeper
        self._shares = Shares(scheduling)
        self._accept = prepare_accept_content(consumer.app.conf.accept_content)
        #: Whether another source is about to take the outcomes to Redis, given this many free slots.
        self.settled_elsewhere: Callable[[int], bool] = lambda free: False
        self._claim_at = self._not_before = 0.0
        self._woken = self._behind = False
        #: Redis has this worker down as idle, and will wake it rather than another.
        self._asleep = False

    def wake(self) -> None:
        self._woken = True
        self._dispatcher.wake()

    def has_work(self) -> bool:
        return self._woken or time.monotonic() >= self._claim_at

    def due_at(self, free: int) -> float:
        if self._behind or (self._ledger.unsettled and not self.settled_elsewhere(free)):
            return self._not_before
        if free or self._asleep:
            return max(0 if self._woken else self._claim_at, self._not_before)
        return math.inf

    def flush(self) -> None:
        while self._ledger.unsettled or self._asleep:
            page = self._ledger.next_page()
            self._receive(self._ask(0, page), 0, page)

    def fill(self, free: int) -> None:
        if time.monotonic() >= self.due_at(free):
            free = self._dispatcher.occupancy.portion(free)
            page = self._ledger.next_page()
            call = self._ask(free, page)
            self._dispatcher.pending.send(call, free, partial(self._take, call, free, page))

    def _take(self, call: Call, free: int, page: Page) -> None:
        for claim in self._receive(call, free, page):
            # Charged now, because the next call goes out before these start.
            self._shares.weigh(claim.grant.queue, claim.grant.tier, claim.weight)
            self._dispatcher.granted.append(partial(self._start, claim, self._shares.charge(claim.grant.queue)))

    def _ask(self, free: int, page: Page) -> Call:
        shares = self._shares
        self._woken, self._claim_at = False, 0
        return work.claim(
            self._store,
            worker=self._worker,
            serial=self._ledger.claim_serial,
            slots=free,
            queues=[(name, shares.clock(name), shares.stride(name)) for name in self._worker.queues],
            settlements=[settlement for settlement, _ in page],
        )

    def _receive(self, call: Call, free: int, page: Page) -> list[Claim]:
        shares = self._shares
        try:
            with self._ledger.settling(page):
                claims, wait, heard = work.claimed(call, self._worker.id)
        except OperationalError:
            self._not_before = time.monotonic() + RETRY_SECONDS
            raise
        for claim in claims:
            self._ledger.held[claim.grant.ticket] = None
        self._ledger.claim_serial += free > 0
        self._behind = wait == 0
        self._asleep = bool(wait) and len(claims) < free
        if wait is None:
            self._claim_at = time.monotonic() + RETRY_SECONDS
            self._register()
        elif self._asleep:
            self._claim_at = time.monotonic() + wait / 1000
            shares.forgive()
        self._housekeeper.announce(heard)
        return claims

    def _start(self, claim: Claim, estimate: float) -> None:
        grant, charge = claim.grant, partial(self._shares.correct, claim.grant.queue, estimate)
        message = Envelope.unpack(claim.message).as_message(grant.queue, self._accept)
        try:
            if not claim.stale:
                request = self._launcher.request(message, message.headers, grant.queue)
                self._launcher.launch(AttemptHandle(self._ledger, grant, request, estimate, charge))
                return
            self._ledger.settle(grant, self._refiled(claim, message))
        except Exception as error:
            described = (error, message.content_type, message.content_encoding, message.headers["id"])
            logger.critical("Can't decode message body: %r [type:%r encoding:%r id:%r]", *described)
            signals.task_rejected.send(sender=self._consumer, message=message, exc=error)
            self._housekeeper.conclude(message, error)
            self._ledger.settle(grant, Failed())
        charge(None)

    def _refiled(self, claim: Claim, message: Any) -> Refiled:
        plan, (args, kwargs, _) = self._launcher.tasks[message.headers["task"]]._tenancy, message.payload
        tenant = claim.grant.tenant or carried_tenant(message.headers)
        priority = checked_priority(message.properties.get("priority"))
        return Refiled(*lane_of(plan, args, kwargs, tenant, tiers=None, queue=claim.grant.queue, priority=priority))
