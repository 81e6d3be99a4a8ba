"""What the scenarios do as Celery's users. An act takes a ``play.Stage``, and returns the outcome."""

import time
from datetime import timedelta

from celery import uuid
from celery.utils.nodenames import worker_direct


def call(*args, do=None, **options):
    options.setdefault("kwargs", {"do": do} if do else {})
    return lambda stage: stage.get(stage.task.apply_async(args, **options))


def do(deed, details=None, **options):
    return call(kwargs={"do": deed, **(details or {})}, **options)


def caught(act):
    """For an act that may raise."""

    def outcome(stage):
        try:
            return act(stage)
        except Exception as error:
            return {"raised": type(error).__name__}

    return outcome


def unstored(do=None, **options):
    return lambda stage: stage.ended(stage.task.apply_async(kwargs={"do": do}, **options))


def canvas(build, **options):
    """``build`` takes the scenario's task and the errback."""
    return lambda stage: stage.get(build(stage.task, stage.app.tasks["errback"]).apply_async(**options))


def in_order(*priorities):
    """The tasks wait together, in a queue that the worker begins to serve afterwards."""

    def act(stage):
        queue = stage.name.replace(" ", "-")
        options = [{} if each is None else {"priority": each} for each in priorities]
        results = [stage.task.apply_async([place], queue=queue, **each) for place, each in enumerate(options)]
        stage.serve(queue)
        starts = [(stage.wait("request", each)[0].at, stage.get(each)[0]) for each in results]
        return [place for _, place in sorted(starts)]

    return act


def waits_for(seconds, **options):
    def act(stage):
        began, result = time.time(), stage.task.apply_async(**options)
        return stage.get(result), stage.wait("request", result)[0].at >= began + seconds

    return act


def runs_twice(**options):
    def act(stage):
        result = stage.task.apply_async(**options)
        stage.ended(result, count=2)
        return sorted(each.fields["hostname"] for each in stage.wait("request", result))

    return act


def with_own(option):
    def act(stage):
        with getattr(stage.app, f"{option}_or_acquire")() as own:
            return stage.get(stage.task.apply_async(**{option: own}))

    return act


def same_id_twice(stage):
    task_id = uuid()
    for count in (1, 2):
        stage.wait("event", stage.task.apply_async([count], task_id=task_id), count, name="task-succeeded")


def expired_chain(stage):
    first = stage.task.s(1).set(expires=-1)
    result = (first | stage.task.s(2)).apply_async()
    stage.wait("event", result.parent, name="task-revoked")
    return result.parent.state, result.state


def stamped(stage):
    steps = stage.task.s(1) | stage.task.s(do="retry_once")
    steps.stamp(batch="b1", owners=["ann", "bo"])
    return stage.get(steps.apply_async())


def router(name, args, kwargs, options, task=None, **_):
    return {"queue": "images", "priority": 3} if list(args or ()) == ["to images"] else None


def to_one_worker(stage, do=None):
    return stage.get(stage.task.apply_async(kwargs={"do": do}, queue=worker_direct("worker1@test")))


def expires_by_local_clock(stage):
    return stage.get(stage.task.apply_async(expires=stage.app.now().replace(tzinfo=None) - timedelta(minutes=1)))


def refused_content(stage):
    """Nothing tells when a worker has refused a message, but the next task passes after it."""
    stage.task.apply_async(serializer="msgpack")
    return stage.get(stage.task.delay())


# Remote control


def _steady(info):
    return {**info, "time_start": bool(info["time_start"]), "worker_pid": bool(info["worker_pid"])}


def inspect_running(command):
    def act(stage):
        result = stage.running(priority=3)
        if command == "active":
            return [_steady(each) for each in stage.ask(command)]
        state, info = stage.ask(command, ids=[result.id])[result.id]
        return state, _steady(info)

    return act


def _seen_by_now(stage):
    """Each answer takes the worker once round its loop, in which it takes a message."""
    for _ in range(5):
        stage.ask("ping")


def inspect_reserved(stage):
    stage.running()
    stage.task.delay()
    _seen_by_now(stage)
    return len(stage.ask("reserved"))


def inspect_scheduled(stage):
    stage.task.apply_async(countdown=3600)
    stage.get(stage.task.delay())
    return len(stage.ask("scheduled"))


def inspect_revoked(stage):
    result = stage.running()
    _revoke(stage, result.id)
    is_listed = result.id in stage.ask("revoked")
    stage.open_gate()
    stage.ended(result)
    return is_listed


def inspect_total(stage):
    stage.wait("event", stage.task.delay(), name="task-succeeded")
    return stage.ask("stats")["total"][stage.name]


def _revoke(stage, task_id, **options):
    stage.app.control.revoke(task_id, reply=True, limit=1, timeout=60, **options)


def revoke_first(stage):
    task_id = uuid()
    _revoke(stage, task_id)
    result = stage.task.apply_async(task_id=task_id)
    stage.wait("event", result, name="task-revoked")
    return result.state


def revoke_waiting(stage):
    stage.running()
    result = stage.task.delay()
    _seen_by_now(stage)
    _revoke(stage, result.id)
    stage.open_gate()
    stage.wait("event", result, name="task-revoked")
    return result.state


def revoke_running(terminate):
    def act(stage):
        result = stage.running()
        _revoke(stage, result.id, terminate=terminate)
        if terminate:
            stage.wait("event", result, name="task-revoked")
        else:
            stage.open_gate()
            stage.ended(result)
        return result.state

    return act
