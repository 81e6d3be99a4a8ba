"""The real Sentry and OpenTelemetry SDKs, which send to memory, with the manual's recipes."""

import functools
import os

import sentry_sdk
from celery import Celery
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

import celery_tenancy as ct
from tests.harness.processes import PATIENCE
from tests.harness.scenarios import main, worker_of

app = Celery("wrapped", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.tenancy_queues = {"celery": {"max_retries": 1, "retry_delay": 0}}
events, spans = [], InMemorySpanExporter()


class InMemory(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            events.append(event)


def start_sdks():
    from examples import tagging

    sentry_sdk.init(
        transport=InMemory(), traces_sample_rate=1, default_integrations=False, integrations=[CeleryIntegration()]
    )
    tagging.provider.add_span_processor(SimpleSpanProcessor(spans))
    CeleryInstrumentor().instrument(tracer_provider=tagging.provider)
    return tagging.provider.get_tracer(__name__)


tracer = start_sdks()
task = functools.partial(app.task, base=ct.TenantTask, bind=True)


class Subclass(ct.TenantTask):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


@task(name="inner", tenant_key="account", base=Subclass)
def inner(self, account, nested=None):
    return [self.tenant, inner(nested), self.tenant] if nested else self.tenant


@task(name="outer", tenant_key="account")
def outer(self, account):
    return [inner("beta"), self.tenant]


@task(name="fails_once", tenant_key="account")
def fails_once(self, account):
    if not self.request.retries:
        raise KeyError("planned")
    return self.tenant


@app.task(name="plain", bind=True)
def plain(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return ct.current_tenant()


@task(name="reports", tenant_key="account")
async def reports(self, account):
    with tracer.start_as_current_span("inside") as span:
        sentry_sdk.capture_message("inside")
        return events[-1]["tags"].get("tenant"), span.attributes.get("tenant"), span.parent is not None


@task(name="crashes", tenant_key="account", max_retries=0)
def crashes(self, account):
    raise KeyError("planned")


@task(name="recorded")
def recorded(self):
    errors = [event["tags"].get("tenant") for event in events if "exception" in event]
    return errors[-1], [span.attributes.get("tenant") for span in spans.get_finished_spans() if "crashes" in span.name]


def check_tasks_are_the_same_under_sentry_and_can_be_tagged():
    assert outer.apply(["acme"]).get() == ["beta", "acme"]
    with worker_of("tests.libraries.wrapped_scenarios:app", "-c", 1):
        assert outer.delay("acme").get(PATIENCE) == ["beta", "acme"]
        assert inner.delay("acme", "beta").get(PATIENCE) == ["acme", "beta", "acme"]
        assert fails_once.delay("acme").get(PATIENCE) == "acme"
        with ct.tenant_context("acme"):
            assert plain.delay().get(PATIENCE) == "acme"

        assert reports.delay("acme").get(PATIENCE) == ["acme", "acme", True]
        crashes.delay("beta").get(PATIENCE, propagate=False)
        assert recorded.delay().get(PATIENCE) == ["beta", ["beta"]]


main(globals())
