"""Reads the facts of a run, and says what it did wrong."""

from . import admissions, costs, keys, outcomes, stalls, usage

CHECKS = {
    "lost": outcomes.lost,
    "repeated": outcomes.repeated,
    "out of order": outcomes.out_of_order,
    "wrong arguments": outcomes.wrong_arguments,
    "wrong result": outcomes.wrong_results,
    "ignored revoke": outcomes.ignored_revokes,
    "wrong abort": outcomes.wrong_aborts,
    "wrong checkpoint": outcomes.wrong_checkpoints,
    "never preempted": outcomes.never_preempted,
    "not refused": outcomes.not_refused,
    "over a rate": admissions.over_a_rate,
    "over a cap": admissions.over_a_cap,
    "overspent": costs.overspent,
    "never bound": admissions.never_bound,
    "broken key": keys.broken_keys,
    "stalled": stalls.stalled,
    "wrong usage": usage.wrong_usage,
}


def check(facts):
    """The cases of each kind of finding that has any. Complaints are what the run saw for itself, such as leaks."""
    found = {kind: list(cases(facts)) for kind, cases in CHECKS.items()}
    for complaint in facts("complaint"):
        found.setdefault(complaint.about, []).append(complaint.text)
    return {kind: cases for kind, cases in found.items() if cases}
