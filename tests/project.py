"""The Celery project that the tests run. ``config["limited"]`` declares the limits of the task ``limited``.

For tasks of its own, a test passes ``extend="some.module:function"`` to ``make_fleet``, or a list of such names.
Each process calls the function with a ``Project``.
"""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from celery import Celery, signals
from kombu.utils.functional import maybe_list

import celery_tenancy as ct
from celery_tenancy.tasks.attempt import current_attempt
from tests.harness.admission import admitted_at
from tests.harness.fleet import configured_app
from tests.harness.history import record

FLASK_LIMIT = ct.RateLimit("1000/s")


class Project(NamedTuple):
    app: Celery
    config: dict
    #: ``app.task``, for this app alone.
    task: Callable
    #: ``note(kind, **fields)`` adds an event to the history.
    note: Callable
    #: ``with noted(task, label, **fields)`` notes a "start" and an "end".
    noted: Callable
    #: ``is_open(gate)`` is true once the test has called ``fleet.open(gate)``.
    is_open: Callable
    #: ``on(signal, kind, *names)`` notes these arguments of a signal, in every process but the test's.
    on: Callable


def tier_from_name(tenant):
    """The tenant "pro-1" is in the tier "pro"."""
    return tenant.partition("-")[0]


def make_app(config):
    app = Celery("project", set_as_current=False)
    app.conf.update(config)
    task = partial(app.task, shared=False)
    note = partial(record, config["history"])

    @contextmanager
    def noted(self, label=None, **fields):
        tenant, request = ct.current_tenant(), self.request
        fields.update(task=self.name, id=request.id, label=label, tenant=tenant, retries=request.retries)
        admitted = admitted_at() if getattr(current_attempt.get(), "grant", None) else None
        note("start", host=request.hostname, tier=tenant and tenant.tier, admitted=admitted, **fields)
        try:
            yield
        finally:
            note("end", **fields)

    def is_open(gate):
        return Path(config["folder"], gate).exists()

    def runs_of(self):
        lines = Path(config["history"]).read_text().splitlines()
        return sum('"start"' in line and self.request.id in line for line in lines)

    def body(self, label=None, seconds=0, gate=None):
        with noted(self, label):
            time.sleep(seconds)
            while gate and not is_open(gate):
                time.sleep(0.005)
        return label

    task(name="work", base=ct.TenantTask, bind=True)(body)
    task(name="other", base=ct.TenantTask, bind=True, **config.get("other", {}))(body)
    task(name="plain", bind=True)(body)
    if config.get("newer"):
        task(name="newer", base=ct.TenantTask, bind=True)(body)

    @task(name="keyed", base=ct.TenantTask, bind=True, tenant_key="account")
    def keyed(self, account, label=None):
        with noted(self, label):
            return self.tenant.id, self.tenant.tier

    def add(self, *values):
        with noted(self):
            return sum(sum(value) if isinstance(value, list) else value for value in values)

    task(name="add", base=ct.TenantTask, bind=True)(add)
    task(name="plain_add", bind=True)(add)

    @task(name="echo", base=ct.TenantTask, bind=True)
    def echo(self, value):
        with noted(self):
            return value

    @task(name="describe", base=ct.TenantTask, bind=True)
    def describe(self):
        request = self.request
        return {"headers": request.headers, "delivery_info": request.delivery_info, "eta": request.eta}

    @task(name="parent", base=ct.TenantTask, bind=True)
    def parent(self, count=1):
        return [app.tasks["work"].delay("child").id for _ in range(count)]

    @task(name="replaces", base=ct.TenantTask, bind=True)
    def replaces(self, value):
        return self.replace(app.tasks["add"].s(value, 1))

    @task(name="errback")
    def errback(request, error, traceback):
        note("errback", id=request.id, error=type(error).__name__, tenant=ct.current_tenant())

    def script(self, *steps, label=None, user=None, tokens=1):
        """Each run does the next step."""
        with noted(self, label, user=user, tokens=tokens, checkpoint=self.last_checkpoint):
            step = steps[runs_of(self) - 1] if runs_of(self) <= len(steps) else "return"
            verb, *details = step if isinstance(step, list) else [step]
            if verb == "sleep":
                time.sleep(details[0])
            elif verb == "fail":
                raise KeyError("planned")
            elif verb == "retry":
                self.checkpoint(self.request.retries)
                raise self.retry(countdown=details[0] if details else 0)
            elif verb == "retry-after":
                raise ct.RetryAfter(*details, *[FLASK_LIMIT] * (self.name == "flask_style"))
            elif verb == "retry with headers":
                raise self.retry(countdown=0, headers={"mine": 1})
            elif verb == "die":
                self.checkpoint("before death")
                os.kill(os.getpid(), signal.SIGKILL)
            elif verb == "gate":
                while not is_open(details[0]):
                    time.sleep(0.005)
                if details[1:2] == ["then retry-after"]:
                    raise ct.RetryAfter(*details[2:])
                if details[1:]:
                    raise self.retry(countdown=0)
        return label

    task(name="scripted", base=ct.TenantTask, bind=True)(script)
    task(
        name="autoretrying",
        base=ct.TenantTask,
        bind=True,
        autoretry_for=(Exception,),
        max_retries=1,
        default_retry_delay=0,
    )(script)
    for name in ("limited", "limited_too"):
        limits = [
            ct.ConcurrencyLimit(**limit) if "limit" in limit else ct.RateLimit(**limit)
            for limit in config.get(name, ())
        ]
        task(name=name, base=ct.TenantTask, bind=True, limits=limits)(script)

    class WithContext(ct.TenantTask):
        def __call__(self, *args, **kwargs):
            """As Flask's guide has it, this never calls the base class's."""
            return self.run(*args, **kwargs)

    task(name="flask_style", base=WithContext, bind=True, limits=[FLASK_LIMIT])(script)

    @task(name="listens", base=ct.AbortableTask, bind=True)
    def listens(self, how="wait", gate=None):
        """Runs until its signal fires or ``gate`` opens."""
        abort = self.abort_signal
        abort.add_callback(lambda task_id=self.request.id: note("fired", id=task_id, reason=abort.reason))
        with noted(self, how, checkpoint=self.last_checkpoint):
            if how == "coroutine":
                abort.run(asyncio.sleep(60))
            page = self.last_checkpoint or 0
            while not (gate and is_open(gate)):
                if how == "spin":
                    abort.raise_if_aborted()
                elif how == "checkpoints":
                    page += 1
                    note("page", page=page)
                    self.checkpoint(page)
                    time.sleep(0.01)
                elif how == "progress":
                    self.update_state(state="PROGRESS")
                    note("seen", aborted=self.is_aborted())
                    time.sleep(0.01)
                elif how in ("stubborn", "stubborn-spin"):
                    if self.is_aborted() and is_open("heed"):
                        abort.raise_if_aborted()
                    if how == "stubborn":
                        time.sleep(0.005)
                elif abort.wait(0.05):
                    abort.raise_if_aborted()
            return abort.reason

    if "slots" in config:
        app.register_task(slot_processor(config, note))

    def on(event, kind, *names):
        def receiver(sender=None, **fields):
            note(kind, **{name: fields[name] for name in names})

        if "FLEET_CONFIG" in os.environ:
            event.connect(receiver, weak=False)

    on(signals.worker_ready, "ready")
    on(signals.task_revoked, "task_revoked", "terminated", "expired")
    on(ct.signals.task_rate_limited, "rate_limited", "tenant", "limit", "group", "countdown")
    on(ct.signals.task_aborted, "task_aborted", "task_id", "reason")
    on(ct.signals.queue_paused, "queue_paused", "queue", "task_id")

    for name in maybe_list(config.get("extend", ())):
        resolve_name(name)(Project(app, config, task, note, noted, is_open, on))
    return app


def slot_processor(config, note):
    options = config["slots"]

    class Sweep(ct.SlotProcessor):
        name = "sweep"
        cycle, every, run_once = options["cycle"], options["every"], options.get("run_once", False)

        def fetch(self, slot):
            return (item for item in range(options["items"]) if slot.owns(item))

        def process(self, item, slot):
            time.sleep(options.get("seconds", 0))
            if options.get("sends"):
                self.app.tasks["keyed"].delay("acme", item)
            note("item", item=item, slot=slot.index, cycle=slot.cycle_number)

        def on_batch_start(self, slot):
            note("slot", slot=slot.index, cycle=slot.cycle_number)

        def on_complete(self, slot):
            note("complete")

    if options.get("key", True):
        Sweep.key = lambda self, item: item
    return Sweep()


app = configured_app(make_app)
