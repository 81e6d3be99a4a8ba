"""What one attempt may see of an abort, and of the attempts before it."""

import pytest

from celery_tenancy import AbortableTask, RetryAfter
from tests.harness.processes import PATIENCE


def add_tasks(project):
    @project.task(name="hands_over", base=AbortableTask, bind=True)
    def hands_over(self):
        self.checkpoint("the predecessor's")
        return self.replace(reads.s())

    @project.task(name="reads", base=AbortableTask, bind=True)
    def reads(self):
        return [self.last_checkpoint]

    @project.task(name="catches_all", base=AbortableTask, bind=True)
    def catches_all(self):
        try:
            if not self.last_checkpoint:
                self.checkpoint("waited")
                raise RetryAfter(0.01)
        except BaseException as error:
            raise self.retry(exc=error, countdown=0) from error
        return self.request.retries

    @project.task(name="asks", base=AbortableTask, bind=True)
    def asks(self, reason):
        self.abort_signal.fire(reason)
        return self.is_aborted()


@pytest.fixture
def fleet(make_fleet):
    return make_fleet(extend=f"{__name__}:add_tasks")


def test_is_aborted_is_true_only_after_a_revoke(fleet):
    assert [fleet.asks(reason) for reason in ("revoked", "shutdown", "lease-lost")] == [True, False, False]


def test_a_replacement_starts_with_no_checkpoint(fleet):
    fleet.worker()
    assert fleet.hands_over.delay().get(PATIENCE) == [None]


def test_waiting_passes_through_a_catch_all_retry(fleet):
    fleet.worker()
    assert fleet.catches_all.delay().get(PATIENCE) == 0
