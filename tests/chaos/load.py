"""What is sent. A family is one send: a task, a chain or a chord."""

import heapq
import itertools
import random
import time
import uuid
from functools import partial

import redis
from celery import chain, chord
from kombu.exceptions import EncodeError, OperationalError

from celery_tenancy import InvalidTask

from . import costs
from .keys import KeyLoad
from .limits import LARGEST_COST, LIMITS, POOL_SIZE, PREEMPTIBLE

OUTAGES = (OperationalError, redis.RedisError)
UNLIMITED = ["unlimited-1", "unlimited-2", "unlimited-3"]
TENANTS = [f"free-{number}" for number in range(150)] + ["pro-1", "pro-2", "pro-3"] * 10 + UNLIMITED * 15
USERS = ["ann", "bob", "cat"]


class Sender:
    """Sends families, and notes what each must do. A part is a task's name, and the arguments that matter."""

    def __init__(self, app, note, families=None):
        self._app, self._note, self._families = app, note, families or itertools.count(1)

    def through(self, app):
        return Sender(app, self._note, self._families)

    def _ignore_results(self):
        """They are read at the end, and subscribing would stall the sender in an outage. Each thread has a backend."""
        backend = self._app.backend
        backend.result_consumer.consume_from = backend.result_consumer.cancel_for = lambda task_id: None
        backend.add_pending_result = lambda *args, **options: None

    def send(self, tenant, *parts, shape=chain, fate="succeeds", task_id=None, **options):
        """``fate`` is "succeeds", "fails" (at the send or later), or "refused" (at the send, and whole)."""
        self._ignore_results()
        family, steps, signatures = next(self._families), [], []
        for number, part in enumerate(parts):
            arguments = {key: value for key, value in part.items() if key != "task"}
            task, step_id = part.get("task", "plain"), task_id or str(uuid.uuid4())
            is_member = shape is chord and number < len(parts) - 1
            after = [] if is_member else list(range(number)) if shape is chord else list(range(number))[-1:]
            steps.append({**arguments, "part": number, "id": step_id, "task": task, "after": after})
            signature = self._app.tasks[task].s(family=family, part=number, **arguments).set(task_id=step_id)
            signatures.append(signature if after else signature.set(**options))
        if shape is chord:
            canvas = chord(signatures[:-1], signatures[-1])
        else:
            canvas = chain(signatures) if len(signatures) > 1 else signatures[0]
        began, refusals = time.time(), (*OUTAGES, EncodeError, InvalidTask, TypeError) if fate == "fails" else OUTAGES
        try:
            canvas.apply_async(tenant=tenant)
            accepted = True
        except refusals:
            accepted = False
        facts = {"tenant": tenant, "is_chord": shape is chord, "countdown": options.get("countdown") or 0}
        self._note("send", family=family, steps=steps, fate=fate, began=began, accepted=accepted, **facts)
        return family, steps[0]["id"]

    def revoke(self, family, task_id):
        """Returns whether it went through."""
        self._ignore_results()
        self._note("revoking", family=family)
        began = time.time()
        try:
            self._app.AsyncResult(task_id).revoke()
        except OUTAGES:
            return False
        self._note("revoked", family=family, began=began)
        return True


class Load:
    def __init__(self, sender, seed, app, note):
        self._sender, self._dice = sender, random.Random(f"load {seed}")
        self._app, self._revokes, self.invoices = app, [], []
        self._keys = KeyLoad(app, note, random.Random(f"keys {seed}"), OUTAGES)

    def _revoke_soon(self, sent):
        heapq.heappush(self._revokes, (time.time() + self._dice.uniform(0, 0.4), sent))

    def _revoke_due(self):
        while self._revokes and self._revokes[0][0] <= time.time():
            _, sent = heapq.heappop(self._revokes)
            if not self._sender.revoke(*sent):
                self._revoke_soon(sent)

    def _ordinary(self):
        """Sends a family from any tenant, and returns its size."""
        dice, send = self._dice, self._sender.send
        tenant, kind, part = dice.choice(TENANTS), dice.random(), {"seconds": dice.choice([0, 0, 0.002, 0.02])}
        if kind < 0.08:
            send(tenant, part, {**part, "retries": dice.choice([0, 0, 1])}, part)
            return 3
        if kind < 0.12:
            send(tenant, *[{"seconds": dice.choice([0, 0.02, 0.05])} for _ in range(4)], part, shape=chord)
            return 5
        if kind < 0.2:
            send(tenant, {**part, "retries": 2})
        else:
            send(tenant, part, countdown=dice.choice([None] * 9 + [0.5]), priority=dice.choice([None, None, 0, 9]))
        return 1

    def _occasional(self):
        """What comes at a steady pace whatever the size of the load, since it is slow or limited."""
        dice, send = self._dice, self._sender.send
        tenant, kind = dice.choice(TENANTS), dice.random()
        if kind < 0.25:
            send(dice.choice(UNLIMITED), {"pages": dice.randint(4, 8)})
        elif kind < 0.3:
            send(dice.choice(UNLIMITED), {"seconds": 0.5}, {}, {}, shape=chord)
        elif kind < 0.4:
            self._revoke_soon(send(tenant, {"deed": "wait_for_abort"}, {}))
        elif kind < 0.5:
            self._revoke_soon(send(tenant, {}, {}, countdown=dice.choice([0.2, 1])))
        elif kind < 0.7:
            send(tenant, {"task": "sync", "seconds": 0.02, "user": dice.choice(USERS), "cost": self._cost()})
        else:
            send(tenant, {"task": dice.choice(["notify", "edit"]), "seconds": 0.02, "user": dice.choice(USERS)})

    def _hog(self):
        """One tenant's long tasks want every slot of the three workers."""
        for _ in range(3 * POOL_SIZE + 2) if PREEMPTIBLE in self._app.tasks else ():
            self._sender.send("unlimited-hog", {"task": PREEMPTIBLE, "pages": self._dice.randint(12, 20)})

    def _cost(self):
        return self._dice.randint(1, LARGEST_COST)

    def burst(self, limit):
        """More than the limit lets through at once, from several tenants if they share it."""
        dice, user = self._dice, self._dice.choice(USERS)
        hourly = limit.period and limit.period > 1
        count = limit.most + 2 if hourly else 2 * limit.most + 2
        for _ in range(count // 2 + 4 if limit.has_cost else count):
            part = {"task": (*limit.tasks, "plain")[0], "user": user, "cost": self._cost()}
            tenant = f"{limit.tier}-1" if limit.tier else dice.choice(UNLIMITED)
            sent = self._sender.send(tenant, {**part, "seconds": 0 if limit.period else 0.2})
            if hourly:
                self.invoices.append(sent)

    def run(self, tasks, seconds, faults_are_over):
        """Sends ``tasks`` ordinary tasks in ``seconds``, and goes on at that pace until the faults are over."""
        brief = [limit for limit in LIMITS if not limit.period or limit.period == 1]
        bursts = itertools.cycle(self._dice.sample(brief, len(brief)))
        sent, next_ordinary, next_occasional, next_burst = 0, 0, 0, 0
        surges = itertools.cycle([self._hog, partial(costs.send_burst, self._app, self._dice, OUTAGES)])
        next_surge = 0
        while sent < tasks or not faults_are_over.is_set():
            self._revoke_due()
            now = time.monotonic()
            if now >= next_burst:
                self.burst(next(bursts))
                next_burst = time.monotonic() + 1
            elif now >= next_surge:
                next(surges)()
                next_surge = time.monotonic() + 2.5
            elif now >= next_occasional:
                self._occasional()
                self._keys.send_some()
                next_occasional = time.monotonic() + 0.08
            elif now >= next_ordinary:
                size = self._ordinary()
                sent, next_ordinary = sent + size, max(next_ordinary, now - 0.5) + size * seconds / tasks
            else:
                time.sleep(min(next_occasional, next_ordinary) - now)
        self._finish_revokes()

    def _finish_revokes(self):
        while self._revokes:
            self._revoke_due()
            time.sleep(0.01)

    def revoke_invoices(self):
        """Those over the hourly limit would outlast the run."""
        for sent in self.invoices:
            self._revoke_soon(sent)
        self._finish_revokes()
