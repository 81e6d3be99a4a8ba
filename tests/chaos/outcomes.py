"""Checks what became of each task: that it ran, how often, in what order, with what, and to what result."""

from collections import Counter

from .limits import MAX_DELIVERIES, PATIENCE, PREEMPTIBLE, RETRY_COUNTDOWN

#: Redis keeps an eta in whole milliseconds.
ROUNDING = 0.002


def _went_with_a_lost_write(facts, step):
    """Whether Redis itself may have lost the message that the step waits for."""
    if any(facts.may_have_lost_sequel(each) for each in step.attempts if each.how == "retried"):
        return True
    if not step.after:
        return facts.is_lost_write(step.send.began, step.send.at)
    return any(
        any(map(facts.may_have_lost_sequel, each.returned)) if each.returned else _went_with_a_lost_write(facts, each)
        for each in facts.before(step)
    )


def _ran_out_of_deliveries(facts, step):
    """A death that another task caused does not count: only the guilty one may spend its deliveries."""
    deaths = [each for each in step.attempts if facts.silences(each) or any(not k.poison for k in facts.kills(each))]
    return len(deaths) >= MAX_DELIVERIES or any(_ran_out_of_deliveries(facts, each) for each in facts.before(step))


def _must_succeed(facts, step):
    if not step.send.accepted or facts.may_be_cancelled(step.send):
        return False
    return not _ran_out_of_deliveries(facts, step)


def lost(facts):
    for step in facts.steps:
        if not step.returned and _must_succeed(facts, step):
            last = step.attempts[-1] if step.attempts else None
            # A task that was running is not lost with Redis's record of it, unless it is told to stop.
            if (last and last.how == "lease-lost" and not facts.silences(last)) or not _went_with_a_lost_write(
                facts, step
            ):
                yield f"{step} never finished; its attempts: {[each.how for each in step.attempts]}"


def _was_told_to_stop(facts, attempt):
    return attempt.how == "shutdown" and any(
        each.worker == attempt.worker and each.at < attempt.ended for each in facts("terminated")
    )


def _stepped_aside(attempt):
    return attempt.how == "preempted" and attempt.step.task == PREEMPTIBLE


def _times_sent(facts, step, retries):
    """A task that runs again sends its retry or its next link again, and a member may complete its chord again."""
    if retries:
        return sum(each.how == "retried" for each in step.tries(retries - 1))
    return 1 + sum(max(len(each.returned) - 1, 0) for each in facts.before(step))


def repeated(facts):
    redelivered = Counter(task_id for event in facts("redelivered") for task_id in event.ids)
    for step in facts.steps:
        for retries, count in Counter(each.retries for each in step.attempts).items():
            if count > 1:
                struck = sum(
                    facts.is_struck(each) or _was_told_to_stop(facts, each) or _stepped_aside(each)
                    for each in step.tries(retries)
                )
                # The redelivery after a worker's death and the death itself are one cause.
                deaths = sum(any(not kill.child for kill in facts.kills(each)) for each in step.tries(retries))
                if count > _times_sent(facts, step, retries) + struck + max(redelivered[step.id] - deaths, 0):
                    yield f"{step} ran {count} times: {[(e.worker, e.admitted, e.how) for e in step.tries(retries)]}"


def out_of_order(facts):
    for attempt in facts.attempts:
        step = attempt.step
        if attempt.retries:
            sources = [[each for each in step.tries(attempt.retries - 1) if each.how == "retried"]]
            countdown = RETRY_COUNTDOWN - ROUNDING
        else:
            sources, countdown = [each.returned for each in facts.before(step)], 0
        if not all(any(each.ended + countdown <= attempt.admitted for each in source) for source in sources):
            yield f"{attempt} started before what it follows had ended"
        elif attempt.admitted < step.send.began + step.send.countdown - ROUNDING:
            yield f"{attempt} started before its countdown was over"


def wrong_arguments(facts):
    for attempt in facts.attempts:
        step, before = attempt.step, facts.before(attempt.step)
        got = (attempt.got if step.send.is_chord else [attempt.got]) if before else []
        made_by = [facts.by_id.get(str(each)) for each in got] if isinstance(got, list) else [None]
        if [each and each.how == "returned" and each.step for each in made_by] != before:
            parts = [each and each.step.part for each in made_by]
            yield f"{attempt} got the results of parts {parts}, not {step.after}"
        if attempt.tenant != step.tenant:
            yield f"{attempt} ran as {attempt.tenant}, not {step.tenant}"
    for start in facts.strangers:
        yield f"family {start.family} part {start.part} was never sent"


def _result_may_be_missing(facts, step):
    """As in Celery, a result that finds Redis full is not stored. Redis may also have lost it."""
    return any(
        any(each.ended <= full.until and each.settled > full.began for full in facts("full"))
        or any(loss.results and each.ended <= loss.until for loss in facts.losses(each))
        or any(loss.results and loss.began <= each.ended <= loss.until for loss in facts("lost writes"))
        for each in step.returned
    )


def _retry_may_be_stored_last(facts, step):
    """Celery reads a state and then writes RETRY. A worker that loses its lease between the two writes it late."""
    return any(each.how == "retried" and facts.silences(each) for each in step.attempts)


def wrong_results(facts):
    for step in facts.steps:
        state, value = facts.results.get(step.id, ("PENDING", None))
        if state == "SUCCESS":
            maker = facts.by_id.get(str(value))
            is_right = maker and maker.step.id == step.id and maker.how == "returned"
        elif not step.send.accepted or _result_may_be_missing(facts, step) or _ran_out_of_deliveries(facts, step):
            is_right = True
        elif facts.may_be_cancelled(step.send):
            is_right = state == ("FAILURE" if step.send.fate == "fails" else "REVOKED")
            is_right = is_right or _cancel_may_be_lost(facts, step)
        else:
            # If it never returned, it is reported as lost.
            is_right = not step.returned or (state == "RETRY" and _retry_may_be_stored_last(facts, step))
        if not is_right:
            yield f"{step} reads {state}: {value}"


def _cancel_may_be_lost(facts, step):
    revokes = [each for each in facts("revoked") if each.family == step.send.family]
    return facts.is_lost_write(step.send.began, max([step.send.at, *(each.at for each in revokes)]) + PATIENCE / 3)


def ignored_revokes(facts):
    """Only a family's first task is revoked."""
    revoked = {each.family: each.at for each in facts("revoked") if not facts.is_lost_write(each.began, float("inf"))}
    for attempt in facts.attempts:
        at = revoked.get(attempt.step.send.family) if not attempt.step.after else None
        waited_in_vain = attempt.step.deed == "wait_for_abort" and attempt.how == "returned"
        if at and attempt.admitted > at:
            yield f"{attempt} was admitted after its revoke at {at:.3f}"
        elif at and waited_in_vain and attempt.ended - at > PATIENCE / 2 and not facts.is_struck(attempt):
            yield f"{attempt} never heard its revoke at {at:.3f}"


def wrong_aborts(facts):
    for attempt in facts.attempts:
        has_cause = {
            "shutdown": lambda each: _was_told_to_stop(facts, each),
            "revoked": lambda each: facts.may_be_cancelled(each.step.send),
            "preempted": _stepped_aside,
            "lease-lost": facts.is_struck,
        }.get(attempt.how)
        if has_cause and not has_cause(attempt):
            yield f"{attempt} was aborted as {attempt.how}, for no such cause"


def wrong_checkpoints(facts):
    for step in (each for each in facts.steps if each.pages):
        for index, attempt in enumerate(step.attempts):
            earlier = step.attempts[:index]
            most = max((step.pages if each.last_page is None else each.last_page for each in earlier), default=0)
            handed_on = earlier and earlier[-1].how in ("shutdown", "preempted") and not facts.is_struck(earlier[-1])
            least = earlier[-1].last_page if handed_on and not facts.losses(attempt) else 0
            if not least <= attempt.first_page <= most:
                yield f"{attempt} resumed at page {attempt.first_page}, not between {least} and {most}"


def never_preempted(facts):
    """Then the run says nothing about preemption."""
    long = [each for each in facts.attempts if each.step.task == PREEMPTIBLE]
    if long and not any(map(_stepped_aside, long)):
        yield f"none of {len(long)} runs stepped aside"


def not_refused(facts):
    for step in (each for each in facts.steps if each.send.fate == "refused"):
        if step.send.accepted or step.attempts:
            yield f"{step} {'was accepted' if step.send.accepted else 'ran, though its canvas was refused'}"
