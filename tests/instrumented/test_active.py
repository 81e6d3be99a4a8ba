"""The run under the SDKs means something only if they were at work."""

import contextlib
import importlib
import os

import psutil
import pytest

from celery_tenancy import TenantTask
from tests.harness.processes import PATIENCE, until

pytestmark = pytest.mark.instrumented


def finished_spans():
    import sentry_sdk

    sentry_sdk.flush()
    return {sdk: list(spans) for sdk, spans in importlib.import_module("tests.instrumented.sdks").finished.items()}


def add_reporter(project):
    project.task(name="finished_spans", base=TenantTask)(finished_spans)


@contextlib.contextmanager
def traces():
    """Begins a trace in each SDK, and gives their ids."""
    import ddtrace
    import sentry_sdk
    from opentelemetry import trace

    with (
        sentry_sdk.start_span(name="request") as sentry,
        trace.get_tracer(__name__).start_as_current_span("request") as opentelemetry,
        ddtrace.tracer.trace("request") as datadog,
    ):
        yield {
            "sentry": sentry.trace_id,
            "opentelemetry": f"{opentelemetry.context.trace_id:032x}",
            "datadog": f"{datadog.trace_id:032x}",
        }


def names_in(spans, trace_ids):
    return {sdk: {name for name, each in spans[sdk] if each == trace_id} for sdk, trace_id in trace_ids.items()}


def test_each_sdk_follows_a_task_from_its_sender_to_its_worker(any_fleet, pool, redis_server):
    assert os.environ.get("TEST_INSTRUMENTED"), "Run this with tox -e instrumented."
    fleet = any_fleet(extend=f"{__name__}:add_reporter")
    worker = fleet.worker(pool=pool, size=1)
    with traces() as trace_ids:
        result = fleet.keyed.delay("acme")
    assert result.get(PATIENCE) == ["acme", "free"]

    sent = names_in(finished_spans(), trace_ids)
    assert "keyed" in sent["sentry"]
    assert "apply_async/keyed" in sent["opentelemetry"]
    assert "celery.apply keyed" in sent["datadog"]

    def has_traced_the_run():
        ran = names_in(fleet.finished_spans.delay().get(PATIENCE), trace_ids)
        return "keyed" in ran["sentry"] and "run/keyed" in ran["opentelemetry"] and "celery.run keyed" in ran["datadog"]

    until(has_traced_the_run, "the spans of the run", pause=0.1)
    processes = psutil.Process(worker.pid), *worker.children()
    reached = {each.raddr.port for process in processes for each in process.net_connections() if each.raddr}
    assert reached == {redis_server.port}
