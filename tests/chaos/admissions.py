"""Holds each limit to the times at which Redis admitted attempts. There is no allowance."""

from collections import Counter, defaultdict, deque
from math import inf

from .limits import LIMITS
from .spans import covered


def groups(facts, limit):
    grouped = defaultdict(list)
    for attempt in sorted(facts.attempts, key=lambda attempt: attempt.admitted):
        if (group := limit.group_of(attempt.step)) is not None:
            grouped[group].append(attempt)
    return grouped


def _as_redis_knew_them(facts, attempts):
    """A primary that lost writes knew all up to then. Its successor knew all but those, and what came after."""
    for loss in facts("lost writes"):
        yield [attempt for attempt in attempts if attempt.admitted <= loss.until]
        attempts = [attempt for attempt in attempts if not loss.began <= attempt.admitted <= loss.until]
    yield attempts


def spending(limit, attempts, period):
    """For each admission, its time and the cost of the window that ends with it."""
    window, spent, fixed = deque(), 0, Counter()
    for attempt in attempts:
        at, cost = attempt.admitted, limit.cost_of(attempt.step)
        window.append((at, cost))
        spent += cost
        fixed[at // limit.period] += cost
        while window[0][0] <= at - period:
            spent -= window.popleft()[1]
        yield at, fixed[at // limit.period] if limit.algorithm == "fixed" else spent


def _holding(facts, attempt):
    """When it surely held its slots: until its end, or until a fault may have given them to another."""
    struck = [each.began for each in facts.kills(attempt) + facts.silences(attempt)]
    struck += [loss.until for loss in facts.losses(attempt) if attempt.admitted >= loss.began]
    return attempt.admitted, min([attempt.ended or inf, *struck])


def over_a_rate(facts, limits=LIMITS):
    for limit in (each for each in limits if each.period):
        for group, attempts in groups(facts, limit).items():
            windows = [
                each for known in _as_redis_knew_them(facts, attempts) for each in spending(limit, known, limit.period)
            ]
            at, spent = max(windows, key=lambda window: window[1])
            if spent > limit.most:
                yield f"{limit.name} of {group} admitted {spent}, not {limit.most}, in the window up to {at:.3f}"


def over_a_cap(facts, limits=LIMITS):
    for limit in (each for each in limits if not each.period):
        for group, attempts in groups(facts, limit).items():
            if over := covered([_holding(facts, attempt) for attempt in attempts], limit.most + 1):
                yield f"{limit.name} of {group} ran more than {limit.most} from {over[0][0]:.3f} to {over[0][1]:.3f}"


def _times_full(facts, limit, attempts):
    if not limit.period:
        return [until for _, until in covered([_holding(facts, attempt) for attempt in attempts], limit.most)]
    if limit.algorithm == "smooth":
        # A late start is never made up for, so two that are as close as it allows are the most to expect.
        return [at for at, spent in spending(limit, attempts, 1.2 * limit.period / limit.most) if spent > 1]
    full = [at for at, spent in spending(limit, attempts, limit.period) if spent + limit.largest_cost > limit.most]
    # It stays full until the oldest start in it is a period old.
    return full + [at + limit.period / 10 for at in full]


def never_bound(facts, limits=LIMITS):
    """The limits that were never full while a task waited for them, so that the run says nothing about them."""
    for limit in limits:
        waits = defaultdict(list)
        for step in facts.steps:
            if step.send.accepted and not step.after and (group := limit.group_of(step)) is not None:
                waits[group].append((step.send.began, step.attempts[0].admitted if step.attempts else inf))
        full = [(group, at) for group, each in groups(facts, limit).items() for at in _times_full(facts, limit, each)]
        if not any(sent < at < admitted for group, at in full for sent, admitted in waits[group]):
            yield limit.name
