"""Checks each tenant's usage against the history's own count of its runs.

A run that ended, and that no fault struck before Redis had its outcome, counts exactly once. These count once or not
at all, and nothing else may count:

- a run that a fault struck, that never ended, or that ended after the last time when all queues were idle;
- a run whose abort signal came before its first line;
- a task's final failure, which counts a run even if no worker reported one;
- for each killed child, one run of any tenant, which the child may have taken and not yet noted.
"""

from collections import Counter
from dataclasses import replace
from math import inf

from . import costs, keys


def _is_certain(facts, attempt, idle_at, id_uses):
    step = attempt.step
    if facts.may_be_cancelled(step.send) or len(step.tries(attempt.retries)) > 1 or id_uses[step.id] > 1:
        # The observer goes by the task's id, which something else may have ended.
        attempt = replace(attempt, settled=inf)
    return attempt.ended is not None and attempt.ended < idle_at and not facts.is_struck(attempt)


def _bounds(facts, idle_at):
    """The fewest and the most runs of each tenant."""
    id_uses = Counter(step.id for step in facts.steps)
    least = Counter(each.tenant for each in facts.attempts if _is_certain(facts, each, idle_at, id_uses))
    most = Counter(start.tenant for start in facts("start"))
    most.update(each.tenant for each in facts("aborted") if each.attempt not in facts.by_id)
    most.update(step.tenant for step in facts.steps if facts.results.get(step.id, [None])[0] == "FAILURE")
    most.update(keys.TENANT for _ in facts("key start"))
    most.update(costs.TENANT for _ in facts("cost start"))
    return least, most


def wrong_usage(facts):
    for usage in facts("usage"):
        counted, (least, most) = Counter(usage.runs), _bounds(facts, usage.idle_at)
        unnoted = sum(kill.child is not None for kill in facts("killed"))
        wrong = (least - counted) + (counted - most if (counted - most).total() > unnoted else Counter())
        for tenant in sorted(wrong):
            yield f"{tenant} has {counted[tenant]} runs in its usage, not between {least[tenant]} and {most[tenant]}"
