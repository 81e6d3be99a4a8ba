"""Importing this switches on the real integrations. They send to memory, and open no connection."""

import os
from collections import deque
from unittest import mock

#: For each SDK, the name and trace id of the spans that this process finished last.
finished = {sdk: deque(maxlen=1000) for sdk in ("sentry", "opentelemetry", "datadog")}

DATADOG_SERVICES = (
    *("INSTRUMENTATION_TELEMETRY", "REMOTE_CONFIGURATION", "CRASHTRACKING", "RUNTIME_METRICS", "PROFILING"),
    *("DATA_STREAMS", "TRACE_STATS_COMPUTATION", "TRACE_HEALTH_METRICS"),
)


def start_sentry():
    import sentry_sdk
    from sentry_sdk.integrations.celery import CeleryIntegration
    from sentry_sdk.integrations.redis import RedisIntegration
    from sentry_sdk.transport import Transport

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                if item.type == "span":
                    finished["sentry"].extend((each["name"], each["trace_id"]) for each in item.payload.json["items"])
                elif event := item.get_transaction_event():
                    finished["sentry"].append((event["transaction"], event["contexts"]["trace"]["trace_id"]))

    sentry_sdk.init(
        transport=InMemory(),
        spotlight=False,
        traces_sample_rate=1,
        # Spares each worker a search for some forty other libraries.
        auto_enabling_integrations=False,
        integrations=[CeleryIntegration(), RedisIntegration()],
    )


def start_opentelemetry():
    from opentelemetry import trace
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class InMemory(SpanProcessor):
        def on_end(self, span):
            finished["opentelemetry"].append((span.name, f"{span.context.trace_id:032x}"))

    provider = TracerProvider()
    provider.add_span_processor(InMemory())
    trace.set_tracer_provider(provider)
    CeleryInstrumentor().instrument()


def start_datadog():
    os.environ.update({f"DD_{service}_ENABLED": "false" for service in DATADOG_SERVICES})
    # Its own headers only, so that each SDK's trace has to cross from the sender to the worker by itself.
    os.environ.update(DD_CELERY_DISTRIBUTED_TRACING="true", DD_TRACE_PROPAGATION_STYLE="datadog")
    # The import makes a writer for the agent, unless it takes the machine for AWS Lambda and no agent is named.
    with mock.patch.dict(os.environ, AWS_LAMBDA_FUNCTION_NAME="tests"):
        for name in ("DD_AGENT_HOST", "DATADOG_TRACE_AGENT_HOSTNAME", "DD_TRACE_AGENT_URL"):
            os.environ.pop(name, None)
        import ddtrace
        from ddtrace.internal.writer import LogWriter

    class InMemory(LogWriter):
        def write(self, spans=None):
            finished["datadog"].extend(
                (f"{each.name} {each.resource}", f"{each.trace_id:032x}") for each in spans or ()
            )

    aggregator = ddtrace.tracer._span_aggregator
    assert type(aggregator.writer) is LogWriter
    aggregator.writer = InMemory()
    ddtrace.patch(celery=True, redis=True, futures=True, asyncio=True)


start_sentry()
start_opentelemetry()
start_datadog()
