"""Workers that only call the scripts, on a Redis whose time the caller moves."""

import heapq
import itertools
import json
from types import SimpleNamespace

from celery_tenancy.app.extension import extension_of
from celery_tenancy.control.results import Results
from celery_tenancy.model.outcomes import Completed
from celery_tenancy.store import clock, controls, reports, work
from celery_tenancy.store.messages import Envelope
from celery_tenancy.store.policy import Policy
from celery_tenancy.tasks.base import own_tasks
from celery_tenancy.worker.shares import Shares

LONG_LEASE = 10**7
_names = itertools.count()


def skip_ahead(store, seconds):
    clock.advance(store, seconds)


class ScriptWorker:
    def __init__(self, app, queues=("celery",), lease=LONG_LEASE):
        extension, self.queues, self.lease = extension_of(app), list(queues), lease
        self.store, self.id, self.serial, self.wait = extension.store, f"simulated{next(_names)}", 0, 0
        self.policy = Policy.of(extension.settings, [task._tenancy for task in own_tasks(app).values()])
        self.registration = work.Registration(self.id, self.id, self.policy, "redis", self.queues)
        self.results = Results(app, extension.store, extension.queues, 30)
        self.shares = Shares(extension.settings.scheduling)
        self.renew()

    @property
    def now(self):
        return reports.now(self.store) / 1000

    def renew(self, lease=None):
        lease = self.lease if lease is None else lease
        renewal = work.renew(self.store, self.registration, lease=lease)
        if renewal.version_to_apply:
            controls.apply_policy(self.store, renewal.version_to_apply)
        return renewal

    def call(self, slots, settlements=(), resend=False):
        self.serial += not resend
        call = work.claim(
            self.store,
            worker=self.registration,
            serial=self.serial,
            slots=slots,
            queues=[(name, self.shares.clock(name), self.shares.stride(name)) for name in self.queues],
            settlements=list(settlements),
        )
        claims, self.wait, news = work.claimed(call, self.id)
        with self.store.client() as client:
            # The script's own time: a stall of this process must not shift it.
            at = int(client.hget(f"{self.store.prefix}meta", "last")) / 1000
        if news.has_endings:
            self.results.write_owed(self.queues)
        return [self._describe(claim, at) for claim in claims]

    def _describe(self, claim, at):
        envelope, grant = Envelope.unpack(claim.message), claim.grant
        args, kwargs, _ = json.loads(envelope.body)
        self.shares.weigh(grant.queue, grant.tier, claim.weight)
        return SimpleNamespace(
            **grant._asdict(),
            at=at,
            id=envelope.headers["id"],
            task=envelope.headers["task"],
            label=args[0] if args else kwargs.get("label"),
            kwargs=kwargs,
            stale=claim.stale,
            estimate=self.shares.charge(grant.queue),
        )

    def claim(self, slots=1, settlements=()):
        """Calls again, as a worker does, for as long as the script asks for that."""
        claims = self.call(slots, settlements)
        while self.wait == 0 and len(claims) < slots:
            claims += self.call(slots - len(claims))
        return claims

    def settlement(self, claim, outcome=None, seconds=0.01):
        self.shares.correct(claim.queue, claim.estimate, seconds * 1000)
        return work.Settlement(claim.job, claim.ticket, outcome or Completed(), seconds * 1000)

    def settle(self, claim, *how, **more):
        self.call(0, [self.settlement(claim, *how, **more)])

    def run(self, count, slots=1, seconds=lambda claim: 0.01, on_start=lambda claim: None):
        """Starts ``count`` tasks. It moves time on only to a task's end, or as far as the script says to sleep."""
        started, running, settlements = [], [], []
        while len(started) < count:
            claims = self.claim(min(slots - len(running), count - len(started)), settlements)
            now, settlements = self.now, []
            for claim in claims:
                started.append(claim)
                on_start(claim)
                heapq.heappush(running, (now + seconds(claim), len(started), claim))
            timer = now + self.wait / 1000 if len(running) < slots and self.wait < work.NEVER else None
            if len(started) == count or (timer is None and not running):
                break
            then = min(filter(None, (timer, running and running[0][0])))
            skip_ahead(self.store, max(then - now, 0))
            while running and running[0][0] <= then:
                claim = heapq.heappop(running)[2]
                settlements.append(self.settlement(claim, seconds=seconds(claim)))
        self.call(0, settlements + [self.settlement(claim, seconds=seconds(claim)) for _, _, claim in running])
        return started
