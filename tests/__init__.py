import os

# Here, because every sender and worker of the suite passes this way.
if order := os.environ.get("TEST_INSTRUMENTED"):
    if order == "last":
        import celery_tenancy  # noqa: F401
    from .instrumented import sdks  # noqa: F401
