"""The tenant on Sentry's events and on OpenTelemetry's spans. Import this where the Celery app is made."""

import sentry_sdk
from celery import signals
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from celery_tenancy import current_tenant


@signals.task_prerun.connect
def tag_sentry(**_):
    # Sentry gives each task a scope of its own, so the tag ends with the task.
    if tenant := current_tenant():
        sentry_sdk.set_tag("tenant", tenant.id)


class TenantSpans(SpanProcessor):
    def on_start(self, span, parent_context=None):
        if tenant := current_tenant():
            span.set_attribute("tenant", tenant.id)


provider = TracerProvider()
provider.add_span_processor(TenantSpans())
