"""Nothing depends on who wraps a task, or in what order."""

import functools
import os

import pytest
from celery import Celery
from celery.app import trace

from celery_tenancy import TenantTask
from tests.harness.scenarios import run_scenario, scenarios_in

WRAPPED = "tests.libraries.wrapped_scenarios"


@pytest.mark.parametrize("name", scenarios_in(WRAPPED))
def test_with_the_real_sdks(cleanup, tmp_path, redis_server, name):
    run_scenario(cleanup, tmp_path, WRAPPED, name, REDIS_URL=redis_server.url)


def passing_on(call):
    return lambda *args, **kwargs: call(*args, **kwargs)


def copying_names(call):
    return functools.wraps(call)(passing_on(call))


def straight_to_run(task, *args, **kwargs):
    return task.run(*args, **kwargs)


@pytest.mark.parametrize("wrap", [passing_on, copying_names])
@pytest.mark.parametrize("wrapped", ["the base, first", "the base, later", "the task", "an annotation"])
@pytest.mark.parametrize("call", [None, straight_to_run], ids=["inherited", "flask"])
def test_a_call_runs_under_its_own_tenant(wrap, wrapped, call):
    app = Celery(broker="memory://", set_as_current=False)
    base = type("Base", (TenantTask,), {"__call__": call} if call else {})
    if wrapped == "the base, first":
        base.__call__ = wrap(base.__call__)
    if wrapped == "an annotation":
        app.conf.task_annotations = {"*": {"__call__": wrap(straight_to_run)}}

    @app.task(base=base, bind=True, tenant_key="account", shared=False, lazy=False)
    def nest(self, account, *others):
        return [self.tenant, *(nest(*others) if others else ()), self.tenant]

    if wrapped == "the base, later":
        base.__call__ = wrap(base.__call__)
    if wrapped == "the task":
        type(nest).__call__ = wrap(type(nest).__call__)
    assert nest(*"abc") == nest.apply([*"abc"]).get() == [*"abccba"]


def wrap_the_tracer(project):
    """As ``sentry_sdk.init()`` does, after the package's import."""
    original = trace.build_tracer

    def build_tracer(name, *args, **options):
        project.note("tracer built", name=name)
        return original(name, *args, **options)

    if "FLEET_CONFIG" in os.environ:
        trace.build_tracer = build_tracer


def test_a_pool_without_children_uses_a_tracer_that_was_wrapped_later(make_fleet):
    fleet = make_fleet(extend=f"{__name__}:wrap_the_tracer")
    fleet.worker(pool="threads")
    assert {"work", "plain"} <= {each.name for each in fleet.history("tracer built")}
