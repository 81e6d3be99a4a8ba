"""Random operations on the scripts, checked against the guarantees."""

import random
from collections import Counter

import pytest

from celery_tenancy.model.outcomes import Completed, Failed, Postponed, Returned
from tests.harness.history import most_in_window
from tests.harness.keys import stray_keys
from tests.harness.simulation import LONGEST_SLEEP, ScriptWorker, skip_ahead, stop_clock

TENANTS = ["free-1", "free-2", "pro-1", "pro:2|{x}", None]
CAPS, RATES = {"free": 2, "pro": 3}, {"free": 3, "pro": 6}
USER_CAP, QUEUE_CAP, TOKENS, LEASE = 1, 5, 12, 1000
CONFIG = {
    "result_backend": None,
    "tenancy_tier_resolver": lambda tenant: "pro" if tenant.startswith("pro") else "free",
    "tenancy_tiers": {
        name: {"weight": CAPS[name], "concurrency": CAPS[name], "rate_limit": f"{RATES[name]}/10s"} for name in CAPS
    },
    "tenancy_queues": {"celery": {"concurrency": QUEUE_CAP}, "side": {}},
    "limited": [{"rate": f"{TOKENS}/10s", "name": "tokens", "cost": "tokens"}, {"limit": USER_CAP, "by": "user"}],
}


class Run:
    def __init__(self, fleet, seed):
        self.fleet, self.tenancy, self.random = fleet, fleet.tenancy, random.Random(seed)
        stop_clock(fleet.app)
        self.workers = [self.new_worker(["celery", "side"]), self.new_worker(["celery"])]
        self.store = self.workers[0].store
        self.open, self.running, self.starts, self.paused = {}, {}, [], set()

    def new_worker(self, queues):
        return ScriptWorker(self.fleet.app, queues, LEASE)

    def send(self):
        pick = self.random.choice
        task, tenant = pick([self.fleet.work, self.fleet.limited]), pick(TENANTS)
        kwargs = {"user": pick("ab"), "tokens": pick([0, 1, 3, TOKENS])} if task.name == "limited" else {}
        options = {"priority": pick([None, None, 0, 9]), "countdown": pick([None] * 4 + [7])}
        result = task.apply_async((), kwargs, tenant=tenant, queue=pick(["celery", "celery", "side"]), **options)
        self.open[result.id] = tenant

    def claim(self, worker=None, slots=None):
        worker, slots = worker or self.random.choice(self.workers), slots or self.random.randint(1, 4)
        claims = worker.claim(slots)
        for claim in claims:
            assert claim.id in self.open, "started after it had ended"
            assert claim.id not in self.running, "started twice"
            assert claim.tenant not in self.paused
            claim.owner = worker
            self.running[claim.id] = claim
            self.starts.append(claim)
        self.check_caps()
        return claims

    def settle(self, outcome=None):
        if not self.running:
            return
        claim = self.running.pop(self.random.choice(list(self.running)))
        postponed = Postponed(3000, self.random.choice([None, "tokens"]))
        outcome = outcome or self.random.choice([Completed()] * 4 + [Failed(), Returned(), postponed])
        claim.owner.settle(claim, outcome, self.random.random())
        if isinstance(outcome, (Completed, Failed)) or getattr(claim, "revoked", False):
            del self.open[claim.id]

    def cancel(self):
        if self.open:
            task_id = self.random.choice(list(self.open))
            assert self.tenancy.cancel(task_id)
            if task_id in self.running:
                self.running[task_id].revoked = True
            else:
                del self.open[task_id]

    def clear(self):
        tenant = self.random.choice(TENANTS[:-1])
        waiting = [each for each, owner in self.open.items() if owner == tenant and each not in self.running]
        assert self.tenancy.clear(tenant) == len(waiting)
        for task_id in waiting:
            del self.open[task_id]

    def toggle_pause(self):
        tenant = self.random.choice(TENANTS[:-1])
        (self.tenancy.resume if tenant in self.paused else self.tenancy.pause)(tenant)
        self.paused ^= {tenant}

    def reweigh(self):
        self.tenancy.override(self.random.choice(TENANTS[:-1]), weight=self.random.choice([1, 50]), ttl=5)

    def wait(self):
        skip_ahead(self.store, self.random.choice([0.1, 1, 4]))

    def replace_worker(self):
        survivor, dead = self.workers
        for _ in range(7):
            skip_ahead(self.store, LEASE / 3)
            survivor.renew()
        for claim in [each for each in self.running.values() if each.owner is dead]:
            del self.running[claim.id]
            dead.settle(claim)  # too late to count
            if self.tenancy.status(claim.id).state in ("FAILED", "CANCELLED"):
                deaths = sum(each.id == claim.id for each in self.starts)
                assert deaths >= 3 or getattr(claim, "revoked", False)
                del self.open[claim.id]
        self.workers[1] = self.new_worker(["celery"])

    def check_caps(self):
        running = list(self.running.values())
        assert sum(claim.queue == "celery" for claim in running) <= QUEUE_CAP
        for (tenant, tier), count in Counter((claim.tenant, claim.tier) for claim in running).items():
            assert not tenant or count <= CAPS[tier]
        assert max(Counter(c.kwargs["user"] for c in running if c.task == "limited").values(), default=0) <= USER_CAP

    def check_counts(self):
        queues = self.tenancy.queues()
        assert sum(queue.running for queue in queues) == len(self.running)
        assert sum(queue.waiting + queue.scheduled + queue.running for queue in queues) == len(self.open)
        assert all(0 <= queue.runnable <= queue.waiting for queue in queues)
        sizes = {info.id: info.waiting + info.scheduled + info.running for info in self.tenancy.tenants()}
        assert +Counter(sizes) == Counter(filter(None, self.open.values()))

    def check_none_asleep(self):
        """With nothing running, a worker that sleeps as long as it is told must get every task that is not paused."""
        worker = self.workers[0]
        for _ in range(5000):
            while self.running:
                self.settle(Completed())
            if not self.claim(worker, 4):
                wait = worker.node.claims.due_at(1) - worker.driver.clock.monotonic()
                if wait * 1000 > LONGEST_SLEEP:
                    break
                skip_ahead(self.store, wait + 0.001)
                for each in self.workers:
                    each.renew()
        assert set(self.open.values()) <= self.paused

    def check_rates(self):
        for tenant in TENANTS[:-1]:
            own = [claim for claim in self.starts if claim.tenant == tenant]
            assert most_in_window(own, 10) <= RATES[CONFIG["tenancy_tier_resolver"](tenant)]
        assert most_in_window(self.starts, 10, lambda claim: claim.kwargs.get("tokens", 0)) <= TOKENS


@pytest.mark.parametrize("seed", range(12))
def test_nothing_is_lost_doubled_over_its_limit_or_left_asleep(make_fleet, seed):
    scheduling = ["weighted-fair-queue", "round-robin", "strict-priority"][seed % 3]
    run = Run(make_fleet(**CONFIG, tenancy_scheduling=scheduling), seed)
    odds = {
        run.send: 30,
        run.claim: 25,
        run.settle: 20,
        run.wait: 12,
        run.cancel: 3,
        run.toggle_pause: 3,
        run.check_counts: 3,
        run.reweigh: 1,
        run.clear: 0.7,
        run.replace_worker: 0.7,
        run.check_none_asleep: 0.5,
    }
    for operation in run.random.choices(list(odds), list(odds.values()), k=700):
        operation()
    run.check_none_asleep()
    for tenant in TENANTS[:-1]:
        run.tenancy.resume(tenant)
        run.tenancy.remove_override(tenant)
    run.paused.clear()
    run.check_none_asleep()
    run.check_counts()
    run.check_rates()
    assert len(run.starts) > 100
    assert stray_keys(run.fleet.redis.client) == []
