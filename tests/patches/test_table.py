import celery

from celery_tenancy.patches.table import PATCHES, Moment, apply
from tests.patches.rows import covering_tests, row_name


def test_each_row_has_a_test_and_each_mark_has_a_row():
    rows, covered = set(map(row_name, PATCHES)), set(covering_tests())
    assert [f"Put @pytest.mark.patch({row!r}) on the test that fails without it." for row in rows - covered] == []
    assert covered - rows == set()


def test_a_second_installation_wraps_nothing_twice():
    before = celery.Celery.send_task
    apply(Moment.IMPORT)
    assert celery.Celery.send_task is before
