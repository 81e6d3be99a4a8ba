"""What Redis granted to the task that is running."""

from celery_tenancy.tasks.attempt import current_attempt


def admitted_at():
    """In seconds, by Redis's clock."""
    return current_attempt.get().grant.admitted_at / 1000


def attempt_id():
    grant = current_attempt.get().grant
    return f"{grant.worker}/{grant.ticket}"
