"""Keeping the worker's lease, and checking its ledger against Redis."""

from __future__ import annotations

import logging
from functools import cached_property
from typing import TYPE_CHECKING

from kombu.exceptions import OperationalError

from ...store import work
from ...store.link import Link
from ...store.work import Grant, Renewal
from ..abort import LEASE_LOST, REVOKED
from .chores import Chore

if TYPE_CHECKING:
    from .node import Node

logger = logging.getLogger(__name__)


class Lease:
    """Renewed from a thread that outlives warm shutdown, and that neither a task nor the broker can hold up."""

    def __init__(self, node: Node) -> None:
        self._node, self._seconds = node, node.runtime.settings.lease
        self._unknown: set[str] = set()
        self._reachable = True
        self.chore = Chore("The tenancy lease", self._keep)

    @cached_property
    def _own_link(self) -> Link:
        # Under gevent a socket belongs to the thread that made it.
        return self._node.runtime.new_link()

    def renew(self, link: Link, seconds: float) -> Renewal:
        node = self._node
        return work.renew(
            link,
            worker=node.id,
            lease=seconds,
            policy=node.policy,
            hostname=node.consumer.hostname,
            queues=sorted({*node.queues, *map(node.runtime.settings.base_queue, node.queues)}),
            backlog="broker" if node.runtime.in_broker else "redis",
        )

    def _keep(self) -> float:
        node = self._node
        running, known = node.ledger.running(), set(node.ledger.held)
        try:
            renewal = self.renew(self._own_link, self._seconds)
        except OperationalError as error:
            if self._reachable:
                logger.warning("Cannot renew the lease. Running tasks go on, and no new one starts. %s", error)
            self._reachable = False
            return min(self._seconds / 10, 0.5)
        self._reachable = True

        held = {ticket: revoked for ticket, _, revoked in renewal.held}
        lost = [run for run in running if run.grant.ticket not in held and not run.is_over]
        if any(run.abort_reason != LEASE_LOST for run in lost):
            logger.warning("The lease ran out, so %d running tasks are no longer this worker's.", len(lost))
        node.abort(lost, LEASE_LOST)
        node.abort([run for run in running if held.get(run.grant.ticket)], REVOKED)
        self._return_strays(renewal, known)
        node.on_renewal(renewal)
        return renewal.wait

    def _return_strays(self, renewal: Renewal, known: set[str]) -> None:
        """A failover can lose a settlement. Redis then counts as ours a task that we know nothing of."""
        node = self._node
        awaited = f"{node.redis_source.serial}."
        unknown = {
            ticket: job
            for ticket, job, _ in renewal.held
            if ticket not in known and ticket not in node.ledger.held and not ticket.startswith(awaited)
        }
        for ticket in self._unknown.intersection(unknown):
            node.ledger.settle(Grant(node.id, unknown[ticket], ticket, "", "", ""), "returned")
        self._unknown = set(unknown)

    def leave(self) -> None:
        """Gives back whatever the worker still holds, with no delivery spent."""
        self.chore.stop()
        while not self.renew(self._node.runtime.link, 0).wait:
            pass
