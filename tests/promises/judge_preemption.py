"""The checks of preemption: a task steps aside only for one that waits, and a newcomer does not wait for long."""

from .books import SETTLING
from .broken import require
from .judge_keys import may_be_gone
from .scenario import STRICT
from .windows import EARLIEST

#: A worker looks this often whether a task should step aside.
LOOKING = 300


def _could_start(play, job):
    books, queue = play.books, job.send.queue
    if books.is_paused(job.send) or job.due_at + play.scenario.preempt_after > play.now:
        return False
    # The gates of a task that was sent by other code are known only once a worker has filed it again.
    if job.code is not books.code:
        return True
    job.lane = books.lane_of(job.send)
    if any(books.opens_at(gate, job.send.cost, EARLIEST) > play.now for gate in books.gates(job)):
        return False
    return not any(
        queue in each.queues and len(each.runs) < each.slots and each.full_at + SETTLING < play.now
        for each in play.machines
        if each.code is books.code and play.now >= play.frozen_until
    )


def _may_be_waiting(books, job):
    if job.state == "blocked":
        return all(may_be_gone(other) for other in books.orders[job.key] if other.number < job.number)
    return job.state in ("waiting", "stranded") or job.has_expired


def check_request(play, run):
    job, books = run.job, play.books
    what = f"{job} was asked at {play.now} to step aside"
    require(run.code.tasks[job.send.task].preemptible, "Safe", f"{what}, but is not preemptible.")
    others = [
        other for other in books.jobs if other.send.tenant != job.send.tenant and other.send.queue in run.machine.queues
    ]
    # The slot may have been filled within this very millisecond, by another that came free.
    just_started = {each.job for each in play.runs if each.at == play.now}
    is_wanted = any(
        other in just_started or (_may_be_waiting(books, other) and _could_start(play, other)) for other in others
    )
    require(is_wanted, "Safe", f"{what}, though no other tenant had a task that waited only for a slot.")


def check_newcomers(play, until):
    """A tenant that has never had a slot is owed one of any tenant that has several."""
    books, patience = play.books, play.scenario.preempt_after + LOOKING
    runs = [run for machine in play.machines for run in machine.runs]
    willing = [run for run in runs if run.code.tasks[run.job.send.task].preemptible and not run.was_asked]
    if not willing or books.code.scheduling == STRICT or play.now < play.frozen_until:
        return
    served = {run.job.send.tenant for run in play.runs}
    for job, *_ in books.lanes.values():
        if job.send.tenant in served or books.gates(job) or books.is_paused(job.send) or books.held_until(job):
            continue
        for run in willing:
            own = [each.at for each in run.machine.runs if each.job.send.tenant == run.job.send.tenant]
            if len(own) > 1 and job.send.queue in run.machine.queues and not run.job.revoked:
                since = max(job.due_at, job.back_at, play.disturbed_at, *own)
                text = f"{job} waited from {since} to {until}, and nobody was asked to step aside, such as {run.job}."
                require(until - since <= patience, "Isolated", text)
