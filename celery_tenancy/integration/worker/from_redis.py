"""Claiming tasks from the Redis backlog."""

from __future__ import annotations

import logging
import math
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import signals
from kombu.exceptions import OperationalError

from ...rules.shares import Shares
from ...store import work
from ...store.link import Call
from ...store.messages import Envelope
from ...store.work import Claim
from ..context import carried_tenant
from ..endings import as_message
from ..filing import checked_priority, lane_of
from .chores import RETRY_SECONDS
from .ledger import Page
from .runs import Run

if TYPE_CHECKING:
    from .node import Node

logger = logging.getLogger(__name__)


class RedisSource:
    def __init__(self, node: Node) -> None:
        self._node, self._ledger = node, node.ledger
        self._shares = Shares(node.runtime.settings.scheduling)
        #: It moves on only after a reply, so that a claim whose reply was lost is asked for again.
        self.serial = 1
        self._claim_at = self._not_before = 0.0
        self._roused = False
        #: Redis has this worker down as idle, and will rouse it rather than another.
        self._asleep = False
        self._behind = False

    def rouse(self) -> None:
        self._roused = True
        self._node.dispatcher.wake()

    def has_work(self) -> bool:
        return self._roused or time.monotonic() >= self._claim_at

    def due_at(self, free: int) -> float:
        if self._behind or (self._ledger.unsettled and not self._node.broker_source.will_settle(free)):
            return self._not_before
        if free or self._asleep:
            return max(0 if self._roused else self._claim_at, self._not_before)
        return math.inf

    def flush(self) -> None:
        while self._ledger.unsettled or self._asleep:
            page = self._ledger.next_page()
            self._receive(self._ask(0, page), 0, page)

    def fill(self, free: int) -> None:
        if time.monotonic() >= self.due_at(free):
            free = self._node.dispatcher.occupancy.portion(free)
            page = self._ledger.next_page()
            call = self._ask(free, page)
            self._node.dispatcher.flight.send(call, free, partial(self._take, call, free, page))

    def _take(self, call: Call, free: int, page: Page) -> None:
        for claim in self._receive(call, free, page):
            # Charged now, because the next call goes out before these start.
            self._shares.weigh(claim.grant.queue, claim.grant.tier, claim.weight)
            self._node.dispatcher.granted.append(partial(self._start, claim, self._shares.charge(claim.grant.queue)))

    def _ask(self, free: int, page: Page) -> Call:
        node, shares = self._node, self._shares
        self._roused, self._claim_at = False, 0
        return work.claim(
            node.runtime.link,
            worker=node.id,
            policy=node.policy.digest,
            serial=self.serial,
            slots=free,
            queues=[(name, shares.clock(name), shares.stride(name)) for name in node.queues],
            settlements=[settlement for settlement, _ in page],
        )

    def _receive(self, call: Call, free: int, page: Page) -> list[Claim]:
        node, shares = self._node, self._shares
        try:
            with self._ledger.settling(page):
                claims, wait, news = work.claimed(call, node.id)
        except OperationalError:
            self._not_before = time.monotonic() + RETRY_SECONDS
            raise
        for claim in claims:
            self._ledger.held[claim.grant.ticket] = None
        self.serial += free > 0
        self._behind = wait == 0
        self._asleep = bool(wait) and len(claims) < free
        if wait is None:
            self._claim_at = time.monotonic() + RETRY_SECONDS
            node.lease.chore.poke()
        elif self._asleep:
            self._claim_at = time.monotonic() + wait / 1000
            shares.forgive()
        node.tell(news)
        return claims

    def _start(self, claim: Claim, estimate: float) -> None:
        node, grant = self._node, claim.grant
        message = as_message(Envelope.unpack(claim.message), grant.queue, node.accept)
        name = message.headers["task"]
        try:
            if claim.stale:
                args, kwargs, _ = message.payload
                lane = lane_of(
                    node.tasks[name],
                    args,
                    kwargs,
                    grant.tenant or carried_tenant(message.headers),
                    queue=grant.queue,
                    priority=checked_priority(message.properties.get("priority")),
                    resolve=False,
                )
                self._shares.correct(grant.queue, estimate, None)
                self._ledger.settle(grant, "refiled", lane)
                return
            request = node.launchers[name].request(message, grant.queue)
        except Exception as error:
            self._shares.correct(grant.queue, estimate, None)
            self._reject(claim, message, error)
            return
        node.launch(Run(node, grant, request, self._finish, estimate))

    def _reject(self, claim: Claim, message: Any, error: Exception) -> None:
        logger.critical(
            "Can't decode message body: %r [type:%r encoding:%r id:%r]",
            error,
            message.content_type,
            message.content_encoding,
            message.headers["id"],
        )
        signals.task_rejected.send(sender=self._node.consumer, message=message, exc=error)
        self._node.fail(message, error)
        self._ledger.settle(claim.grant, "failed")

    def _finish(self, run: Run, outcome: str, detail: Any, runtime: float) -> None:
        self._shares.correct(run.grant.queue, run.estimate, runtime)
        self._ledger.settle(run.grant, outcome, detail, runtime)
