"""What the scenarios' tasks do. Nothing here imports the package."""

import os
import signal
import time
from pathlib import Path

import celery
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.worker.request import Request

from tests.harness.history import record
from tests.harness.processes import until

#: How the ids begin of the tasks that only mark the end of a scenario.
FENCE = "fence-"


def note(app, kind, **fields):
    record(app.conf.history, kind, **as_json(fields))


def as_json(value):
    if isinstance(value, dict):
        return {str(key): as_json(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_json(each) for each in value]
    if isinstance(value, celery.Task):
        return value.name
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    return value if isinstance(value, (str, int, float, type(None))) else repr(value)


def flag(app, name):
    return Path(app.conf.folder, name)


def _is_first_run(task):
    ran = flag(task.app, f"ran-{task.request.id}")
    return not ran.exists() and not ran.touch()


def fail(task):
    raise KeyError("planned")


def fail_once(task):
    if not task.request.retries:
        fail(task)


def retry_once(task, **options):
    if not task.request.retries:
        raise task.retry(**{"countdown": 0, **options})


def retry_elsewhere(task):
    retry_once(task, queue="images")
    # Celery sends a retry before it stores RETRY, which could then replace the other worker's SUCCESS.
    until(lambda: read_state(task) == "RETRY")


def retry_always(task, **options):
    raise task.retry(countdown=0, **options)


def retry_with_cause(task):
    raise task.retry(exc=KeyError("cause"), countdown=0, max_retries=1)


def ignore(task):
    raise Ignore


def reject(task):
    raise Reject("planned", requeue=False)


def requeue_once(task):
    if _is_first_run(task):
        raise Reject("planned", requeue=True)


def die_once(task):
    if _is_first_run(task):
        os.kill(os.getpid(), signal.SIGKILL)


def wait_for_gate(task):
    while not flag(task.app, task.name).exists():
        time.sleep(0.005)


def sleep(task):
    time.sleep(600)


def catch_soft_limit(task):
    try:
        wait_for_gate(task)
    except SoftTimeLimitExceeded:
        return "caught"


def report_progress(task):
    task.update_state(state="PROGRESS", meta={"done": 1})
    task.send_event("task-progress", done=1)
    return task.AsyncResult(task.request.id).state


def read_state(task):
    return task.AsyncResult(task.request.id).state


def send_child(task, **options):
    return task.apply_async(["child"], **options).id


def call_child(task):
    return task("called"), task.apply(["applied"]).get(disable_sync_subtasks=False)


def wait_for_child(task):
    return task.delay("child").get(timeout=1)


def replace(task):
    return task.replace(task.s("replacement"))


def replace_with_chain(task):
    return task.replace(task.s(1) | task.s(2))


def replace_with_group(task):
    return task.replace(celery.group(task.s(1), task.s(2)))


def return_unserializable(task):
    return {1j}


def return_much(task):
    return "x" * 3000


def body(self, *values, do=None, **details):
    """Returns its values, or what the function of this module that ``do`` names has returned."""
    note(self.app, "request", id=self.request.id, fields=vars(self.request))
    return globals()[do](self, **details) if do else list(values)


def fence(self):
    pass


def errback(request, error, traceback):
    note(celery.current_app, "hook", id=request.id, name="errback", place="errbacks", fields={"error": error})


def _hook(name):
    def hook(self, *args, **kwargs):
        fields = {"args": [type(each).__name__ for each in args]}
        note(self.app, "hook", id=self.request.id, name=name, place="the task", fields=fields)

    return hook


HOOKS = {name: _hook(name) for name in ("before_start", "on_success", "on_failure", "on_retry", "after_return")}


class NotingRequest(Request):
    def _note(self, name):
        note(self.task.app, "hook", id=self.id, name=name, place="the request", fields={})

    def on_accepted(self, *args, **kwargs):
        self._note("on_accepted")
        super().on_accepted(*args, **kwargs)

    def on_success(self, *args, **kwargs):
        self._note("on_success")
        return super().on_success(*args, **kwargs)

    def on_failure(self, *args, **kwargs):
        self._note("on_failure")
        return super().on_failure(*args, **kwargs)

    def on_retry(self, *args, **kwargs):
        self._note("on_retry")
        return super().on_retry(*args, **kwargs)

    def on_timeout(self, *args, **kwargs):
        self._note("on_timeout")
        return super().on_timeout(*args, **kwargs)
