"""The checks of ``Unique``, ``Debounce`` and ``Ordered``.

A duplicate merges only into a task that is still to start, and every task that is left must run. So a run follows each
send. A key that is not freed leaves a task waiting, or a record in Redis.
"""

from .books import DELIVERIES, SETTLING
from .broken import require


def may_be_gone(job):
    """Redis may have ended it already, as it reaps a dead worker sooner than the books do."""
    can_end = job.revoked or job.deaths >= DELIVERIES or job.send.expires
    return job.doubtful or (job.state == "stranded" and can_end)


def check_merge(play, job, survivor):
    """``survivor`` is what the sender was told."""
    expected = play.books.survivor(job)
    if survivor is expected:
        return
    if not survivor:
        # Asked for just after its expiry, Redis may have been quicker than the books.
        is_excused = may_be_gone(expected) or expected.expires_at <= play.now
        require(is_excused, "Safe", f"{job} was sent at {play.now}, and not merged with {expected}.")
        return
    what = f"{job} was merged at {play.now} into {survivor}, which"
    require(job.may_merge and survivor.may_merge and survivor.key == job.key, "Safe", f"{what} is no match for it.")
    require(not survivor.revoked, "Safe", f"{what} was cancelled.")
    require(job.rule.until == "end" or not survivor.runs, "Safe", f"{what} had started.")
    is_unsettled = survivor.runs and survivor.back_at + SETTLING >= play.now
    require(survivor.is_open or survivor.has_expired or is_unsettled, "Safe", f"{what} is {survivor.state}.")


def check_start(play, job, arguments_of, at):
    what = f"{job} started at {at}"
    require(arguments_of == job.arguments_of, "Safe", f"{what} with the arguments of job {arguments_of}.")
    for other in play.books.orders.get(job.key, ()):
        require(other is job or other.state not in ("running", "claimed"), "Safe", f"{what}, beside {other}.")
        if other.number < job.number:
            is_gone = may_be_gone(other) or (other.state != "running" and other.expires_at <= at)
            require(is_gone, "Safe", f"{what}, ahead of {other}, which is {other.state}.")
    latest = play.books.latest_starts.get(job.key)
    require(not latest or latest.number <= job.number, "Safe", f"{what}, after {latest}.")
