"""Finds work that stood still beside a free worker.

A task stalled if, for one unbroken stretch, it was due, all of its limits had room and one worker had a free slot.
The time in which a fault was at work, or a process could not run, is taken out of that stretch.
"""

from collections import defaultdict
from functools import cache
from math import inf

from .admissions import groups, spending
from .limits import CHILD_RECOVERY, LIMITS, POOL_SIZE, RETRY_COUNTDOWN
from .spans import covered, length, merged, without

LONGEST_STALL = 2
#: About what it takes to report an end. An attempt that takes longer only adds that to a wait.
REPORTING = 0.05
#: Windows are lengthened by up to this much.
SLACK = 0.1


def _given_up(facts, attempt):
    """By when an attempt that did not finish is due again. A fault's own recovery is taken out elsewhere."""
    kills = [kill.began + (CHILD_RECOVERY if kill.child else 0) for kill in facts.kills(attempt)]
    return min(kills, default=attempt.ended or inf)


def _occupying(facts, attempt):
    following = [each.admitted for each in attempt.step.tries(attempt.retries) if each.admitted > attempt.admitted]
    return attempt.admitted, (attempt.ended or min([_given_up(facts, attempt), *following])) + REPORTING


def _due(facts, attempt):
    """The latest of the events that could have made it due."""
    step = attempt.step
    earlier = [each for each in step.tries(attempt.retries) if each.admitted < attempt.admitted]
    causes = [max(_given_up(facts, each), each.ended or 0) for each in earlier]
    if attempt.retries:
        sources, countdown = step.tries(attempt.retries - 1), RETRY_COUNTDOWN
    else:
        sources, countdown = [each for before in facts.before(step) for each in before.returned], 0
    causes += [each.ended + countdown for each in sources if each.ended and each.ended < attempt.admitted]
    return max([step.send.at + step.send.countdown, *causes])


def _full(facts, limit, attempts):
    if not limit.period:
        return covered([_occupying(facts, attempt) for attempt in attempts], limit.most)
    period = limit.period + SLACK
    if limit.algorithm == "smooth":
        return [(attempt.admitted, attempt.admitted + period / limit.most) for attempt in attempts]
    return [
        (at, at + period) for at, spent in spending(limit, attempts, period) if spent + limit.largest_cost > limit.most
    ]


def _unavailable(facts):
    """For each worker, when it was not there, not serving or full."""
    spans, running = defaultdict(list), defaultdict(list)
    for attempt in facts.attempts:
        running[attempt.worker].append(_occupying(facts, attempt))
    since = defaultdict(lambda: -inf)
    for event in sorted(facts("serving") + facts("not serving"), key=lambda event: event.at):
        if event.kind == "not serving":
            since.setdefault(event.worker, event.at)
        else:
            spans[event.worker].append((since[event.worker], event.at))
            del since[event.worker]
    for worker in spans:
        gone = [each.at for each in facts("terminated") if each.worker == worker]
        gone += [each.began for each in facts("killed") if each.worker == worker and not each.child]
        spans[worker] += [(at, inf) for at in (*gone, since.get(worker, inf))]
        spans[worker] += [(each.began, each.until) for each in facts("hung") if each.worker == worker]
        spans[worker] += covered(running[worker], POOL_SIZE)
    return {worker: merged(each) for worker, each in spans.items()}


def stalled(facts, limits=LIMITS):
    longest = LONGEST_STALL + sum(setup.longest_deferral for setup in facts("setup"))
    disturbed = merged((each.began, each.until) for each in facts("disturbed") + facts("paused"))
    unavailable, grouped = _unavailable(facts), {limit: groups(facts, limit) for limit in limits}
    full = cache(lambda limit, group: _full(facts, limit, grouped[limit].get(group, ())))
    for attempt in facts.attempts:
        wait = (_due(facts, attempt), attempt.admitted)
        if length(without([wait], disturbed)) < longest:
            continue
        held = merged(span for limit in limits for span in full(limit, limit.group_of(attempt.step)))
        startable = list(without([wait], held))
        stretches = [(worker, span) for worker, away in unavailable.items() for span in without(startable, away)]
        for worker, stretch in stretches:
            if (seconds := length(without([stretch], disturbed))) >= longest:
                yield f"{attempt} had stood for {seconds:.1f} s from {stretch[0]:.3f}, while {worker} was free"
                break
