"""The pytest plugin of a run in the copy: it keeps the wanted cases, and writes down how each ended."""

import json
import os
from pathlib import Path

import pytest

from tests.harness.history import record


def is_wanted(item, node_id, case):
    function, _, parameters = item.nodeid.partition("[")
    parts = parameters.removesuffix("]").split("-")
    if function != node_id or not set(filter(None, case.split("-"))) <= set(parts):
        return False
    # RabbitMQ's cases are slow, so they run only if they are asked for by name.
    return bool(case) or not item.get_closest_marker("rabbitmq")


def pytest_collection_modifyitems(items):
    import celery_tenancy

    if not Path(celery_tenancy.__file__).is_relative_to(Path.cwd()):
        raise pytest.UsageError(f"The tests would run on {celery_tenancy.__file__}, which is not the copy.")
    wanted = json.loads(os.environ["MUTANT_TESTS"])
    items[:] = [item for item in items if any(is_wanted(item, *each) for each in wanted)]
    for item in items:
        item.named_as = [each for each in wanted if is_wanted(item, *each)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    error = call.excinfo
    record(
        os.environ["MUTANT_REPORT"],
        report.outcome,
        test=item.name,
        named_as=item.named_as,
        when=call.when,
        error=error and error.typename,
        message=error and error.exconly(tryshort=True),
        output=report.capstdout + report.caplog,
    )
    return report
