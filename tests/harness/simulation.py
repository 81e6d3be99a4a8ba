"""Workers that only call the scripts, on a Redis whose time the caller moves."""

import heapq
import itertools
import json
from types import SimpleNamespace

from celery_tenancy import AbortableTask
from celery_tenancy.integration.endings import write_endings
from celery_tenancy.integration.runtime import runtime_of
from celery_tenancy.rules.shares import Shares
from celery_tenancy.store import controls, reports, work
from celery_tenancy.store.messages import Envelope
from celery_tenancy.store.policy import Policy

LONG_LEASE = 10**7
_names = itertools.count()


def skip_ahead(link, seconds):
    with link.client() as client:
        client.hincrby(f"{link.prefix}meta", "offset", round(seconds * 1000))


class ScriptWorker:
    def __init__(self, app, queues=("celery",), lease=LONG_LEASE):
        self.runtime, self.queues, self.lease = runtime_of(app), list(queues), lease
        self.link, self.id, self.serial, self.wait = self.runtime.link, f"simulated{next(_names)}", 0, 0
        tasks = [task for task in app.tasks.values() if isinstance(task, AbortableTask)]
        self.policy = Policy.of(self.runtime.settings, {task.plan: task.declared_rate for task in tasks})
        self.shares = Shares(self.runtime.settings.scheduling)
        self.renew()

    @property
    def now(self):
        return reports.now(self.link) / 1000

    def renew(self, lease=None):
        lease = self.lease if lease is None else lease
        renewal = work.renew(
            self.link,
            worker=self.id,
            lease=lease,
            policy=self.policy,
            hostname=self.id,
            queues=self.queues,
            backlog="redis",
        )
        if renewal.version_to_apply:
            controls.apply_policy(self.link, renewal.version_to_apply)
        return renewal

    def call(self, slots, settlements=(), resend=False):
        self.serial += not resend
        call = work.claim(
            self.link,
            worker=self.id,
            policy=self.policy.digest,
            serial=self.serial,
            slots=slots,
            queues=[(name, self.shares.clock(name), self.shares.stride(name)) for name in self.queues],
            settlements=list(settlements),
        )
        claims, self.wait, news = work.claimed(call, self.id)
        with self.link.client() as client:
            # The script's own time: a stall of this process must not shift it.
            at = int(client.hget(f"{self.link.prefix}meta", "last")) / 1000
        if news.has_endings:
            write_endings(self.runtime, self.queues)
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

    def settlement(self, claim, outcome="completed", seconds=0.01, detail=False):
        self.shares.correct(claim.queue, claim.estimate, seconds * 1000)
        return claim.job, claim.ticket, outcome, seconds * 1000, detail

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
            skip_ahead(self.link, max(then - now, 0))
            while running and running[0][0] <= then:
                claim = heapq.heappop(running)[2]
                settlements.append(self.settlement(claim, seconds=seconds(claim)))
        self.call(0, settlements + [self.settlement(claim, seconds=seconds(claim)) for _, _, claim in running])
        return started
