"""Which test covers each row of ``patches/table.py``.

A test anywhere in the suite names its rows with ``@pytest.mark.patch("group.set")``. ``case="gevent"`` says which of
its parameters matter. ``python -m tests.mutants row:`` takes each row out, and shows that its tests then fail.
"""

from collections import defaultdict

from celery.worker.control import Panel

from tests.harness.catalog import marked


def row_name(patch):
    owner = patch.owner
    if owner is Panel.data:
        owner = "Panel"
    elif not isinstance(owner, str):
        owner = getattr(owner, "__name__", None) or getattr(owner, "name", None) or type(owner).__name__
    return f"{owner.lstrip('_') or 'consumer'}.{patch.name}"


def covering_tests():
    """Node ids by row."""
    tests = defaultdict(list)
    for node_id, rows, keywords in marked("patch"):
        for row in rows:
            tests[row].append(f"{node_id}[{keywords['case']}]" if "case" in keywords else node_id)
    return dict(tests)
