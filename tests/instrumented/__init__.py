"""With ``TEST_INSTRUMENTED`` set, every sender and worker of the suite runs under Sentry, OpenTelemetry and Datadog.

Its value, ``first`` or ``last``, says whether they start before or after the package is imported.
"""
