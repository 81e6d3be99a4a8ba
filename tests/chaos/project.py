"""The app under test. Its tasks and workers write what they do to the history."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

from celery import Celery, bootsteps, signals
from celery.worker.control import control_command
from gevent.monkey import get_original
from kombu.transport import redis as redis_transport

import celery_tenancy as ct
from tests.harness.admission import admitted_at, attempt_id
from tests.harness.fleet import configured_app
from tests.harness.history import record

from . import costs, keys
from .limits import LIMITS, PATIENCE, PREEMPT_AFTER, PREEMPTIBLE, RETRY_COUNTDOWN, WEIGHTS, tier_of

PAGE_SECONDS = 0.1
SHORTEST_PAUSE = 0.25


def tiers():
    declared = {name: {"weight": weight} for name, weight in WEIGHTS.items()}
    for limit in LIMITS:
        if limit.tier and limit.period:
            declared[limit.tier]["rate_limit"] = f"{limit.most}/{limit.period}s"
        elif limit.tier:
            declared[limit.tier]["concurrency"] = limit.most
    return declared


def declare(limit):
    options = {"name": limit.name.replace(" ", "-"), "by": "user" if limit.by_user else None}
    if not limit.period:
        return ct.ConcurrencyLimit(limit.most, **options)
    cost = "cost" if limit.has_cost else 1
    return ct.RateLimit(f"{limit.most}/{limit.period}s", algorithm=limit.algorithm, cost=cost, **options)


def watch_for_pauses(note, is_over=lambda: False):
    """Notes each time that this process could not run, so that a busy machine counts as the fault that it is."""
    sleep = get_original("time", "sleep")

    def watch():
        last = time.time()
        while not is_over():
            sleep(0.05)
            began, last = last, time.time()
            if last - began > SHORTEST_PAUSE:
                note("paused", began=began, until=last)

    get_original("_thread", "start_new_thread")(watch, ())


def report_worker(app, note):
    class Serving(bootsteps.StartStopStep):
        """A worker that is connecting to its broker again takes no tasks."""

        requires = ("celery.worker.consumer.tasks:Tasks",)

        def start(self, consumer):
            note("serving", worker=consumer.hostname)

        def stop(self, consumer):
            note("not serving", worker=consumer.hostname)

    def on_ready(sender, **_):
        watch_for_pauses(partial(note, worker=sender.hostname))
        note("ready")

    app.steps["consumer"].add(Serving)
    signals.worker_ready.connect(on_ready, weak=False)


@control_command()
def stop_popping(state):
    redis_transport.Channel._brpop_start = lambda *args, **options: None
    return {"ok": "stopped"}


def kill_own_worker(task, note):
    note("killed", worker=task.request.hostname, child=None, began=time.time(), poison=True)
    os.kill(task.app.worker_pid, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def run_subprocess(task, note):
    with subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(60)"]) as child:
        note("subprocess", worker=task.request.hostname, child=child.pid)
        time.sleep(3)
        child.kill()


def wait_for_abort(task, note):
    task.abort_signal.wait(PATIENCE)
    task.abort_signal.raise_if_aborted()


DEEDS = {deed.__name__: deed for deed in (kill_own_worker, run_subprocess, wait_for_abort)}


def make_app(config):
    app = Celery("chaos", set_as_current=False)
    app.conf.update(config, tenancy_tiers=tiers(), tenancy_tier_resolver=tier_of, tenancy_preempt_after=PREEMPT_AFTER)
    app.worker_pid = os.getpid()
    note = partial(record, config["history"])
    report_worker(app, note)
    ct.signals.task_aborted.connect(
        lambda tenant, **_: note("aborted", attempt=attempt_id(), tenant=tenant), weak=False
    )

    def work(self, got=None, *, family, part, seconds=0, retries=0, pages=0, deed=None, user=None, cost=1):
        """Returns its attempt's id, so that whoever reads a result can tell which run made it."""
        attempt, request = attempt_id(), self.request
        page = (self.last_checkpoint or 0) if pages else 0
        where = {"attempt": attempt, "admitted": admitted_at(), "worker": request.hostname, "tenant": self.tenant}
        note("start", family=family, part=part, retries=request.retries, got=got, page=page, **where)
        try:
            time.sleep(seconds)
            if deed:
                DEEDS[deed](self, note)
            while page < pages:
                time.sleep(PAGE_SECONDS)
                page += 1
                self.checkpoint(page)
        except ct.Aborted:
            note("end", attempt=attempt, how=self.abort_signal.reason, page=page)
            raise
        is_last = request.retries >= retries
        note("end", attempt=attempt, how="returned" if is_last else "retried", page=page)
        if not is_last:
            raise self.retry(countdown=RETRY_COUNTDOWN)
        return attempt

    for name in {"plain", *(name for limit in LIMITS for name in limit.tasks)}:
        limits = [declare(limit) for limit in LIMITS if name in limit.tasks]
        app.task(name=name, base=ct.TenantTask, bind=True, shared=False, limits=limits)(work)
    costs.add_task(app, note)
    if app.conf.get("tenancy_backlog") != "broker":
        app.task(name=PREEMPTIBLE, base=ct.TenantTask, bind=True, shared=False, preemptible=True)(work)
        keys.add_tasks(app, note)
    return app


app = configured_app(make_app)
