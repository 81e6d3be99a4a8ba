"""Ordered, unique and debounced tasks: what is sent, and the check that a key's runs are in order and apart.

They have events of their own, since a duplicate rightly never runs.
"""

import itertools
import time
from collections import defaultdict
from math import inf
from types import SimpleNamespace

import celery_tenancy as ct
from tests.harness.admission import admitted_at, attempt_id

from .limits import LEASE, RETRY_COUNTDOWN

QUIET, MAX_WAIT = 0.4, 1
RULES = {
    "ordered": ct.Ordered(by="key"),
    "unique": ct.Unique(by="key"),
    "debounce": ct.Debounce(QUIET, by="key", max_wait=MAX_WAIT),
}
TENANT, KEYS, AT_ONCE = "unlimited-keys", 3, 2


def add_tasks(app, note):
    def work(self, key, number, retries):
        attempt, where = attempt_id(), {"admitted": admitted_at(), "worker": self.request.hostname}
        note("key start", task=self.name, key=key, number=number, attempt=attempt, **where)
        time.sleep(0.01)
        is_last = self.request.retries >= retries
        note("key end", attempt=attempt, is_last=is_last)
        if not is_last:
            raise self.retry(countdown=RETRY_COUNTDOWN)

    options = {"base": ct.TenantTask, "bind": True, "shared": False, "ignore_result": True, "max_deliveries": 100}
    for name, rule in RULES.items():
        app.task(name=name, **{name: rule}, **options)(work)


class KeyLoad:
    def __init__(self, app, note, dice, outages):
        self._app, self._note, self._dice, self._outages = app, note, dice, outages
        self._numbers = itertools.count()

    def send_some(self):
        """To one key, so that they would run together if nothing kept them apart."""
        name, key = self._dice.choice(list(RULES)), self._dice.randrange(KEYS)
        if name not in self._app.tasks:
            return
        for number in itertools.islice(self._numbers, AT_ONCE):
            began, retries = time.time(), int(self._dice.random() < 0.1)
            try:
                self._app.tasks[name].apply_async((key, number, retries), tenant=TENANT)
            except self._outages:
                self._note("key send raised", task=name, key=key, number=number, began=began)
                return
            self._note("key send", task=name, key=key, number=number, began=began)


def _runs_by_key(facts):
    ends, runs = {end.attempt: end for end in facts("key end")}, defaultdict(list)
    for start in sorted(facts("key start"), key=lambda start: start.admitted):
        end = ends.get(start.attempt)
        ended = end and end.at
        run = SimpleNamespace(**vars(start), ended=ended, is_last=end and end.is_last, settled=(ended or inf) + LEASE)
        runs[start.task, start.key].append(run)
    return runs


def _overlaps(facts, runs):
    for run, later in itertools.pairwise(runs):
        # Redis's times are rounded down to the millisecond.
        if run.ended and later.admitted + 0.001 < run.ended and not (facts.silences(run) or facts.losses(run)):
            yield f"{later.number} started at {later.admitted:.3f}, before {run.number} had ended"


def _disorder(facts, sends, runs):
    """Only accepted sends count: one that raised may have arrived at any time, or never."""
    own = defaultdict(list)
    for run in runs:
        own[run.number].append(run)
    sound = [
        send.number
        for send in sends
        if not facts.is_lost_write(send.began, max([send.at, *(run.settled for run in own[send.number])]))
        and not any(facts.silences(run) for run in own[send.number])
    ]
    yield from (f"{number} never finished" for number in sound if not any(run.is_last for run in own[number]))
    for number, later in itertools.pairwise(each for each in sound if own[each]):
        if own[later][0].admitted < own[number][-1].admitted:
            yield f"{later} started at {own[later][0].admitted:.3f}, before the last run of {number}"


def _missed(facts, last, runs):
    """A task that has started once counts as running, so a later send is never its duplicate."""
    if not facts.is_lost_write(last.began, inf) and not any(run.admitted + 0.001 >= last.began for run in runs):
        yield f"no run started after the last send, at {last.began:.3f}"


def _stale(facts, last, runs):
    if not facts.is_lost_write(last.began, inf) and not any(run.number >= last.number for run in runs):
        yield f"no run had the arguments of the last send, {last.number}"


def _early(facts, sends, runs):
    """A run has the arguments of the last of its sends, and those began after the ones of the run before it."""
    raised = [each for each in facts("key send raised") if (each.task, each.key) == (sends[0].task, sends[0].key)]
    began = {send.number: send.began for send in (*sends, *raised)}
    for before, number in itertools.pairwise([-1, *sorted({run.number for run in runs})]):
        admitted = min(run.admitted for run in runs if run.number == number)
        due = min(began[number] + QUIET, min(at for each, at in began.items() if each > before) + MAX_WAIT)
        if admitted + 0.001 < due and not facts.is_lost_write(began.get(before, 0), admitted):
            yield f"{number} started at {admitted:.3f}, before it was due at {due:.3f}"


CHECKS = {
    "ordered": _disorder,
    "unique": lambda facts, sends, runs: _missed(facts, sends[-1], runs),
    "debounce": lambda facts, sends, runs: (*_stale(facts, sends[-1], runs), *_early(facts, sends, runs)),
}


def broken_keys(facts):
    runs, sends = _runs_by_key(facts), defaultdict(list)
    for send in facts("key send"):
        sends[send.task, send.key].append(send)
    for (task, key), own in sends.items():
        ran = runs[task, key]
        yield from (f"{task} key {key}: {text}" for text in (*_overlaps(facts, ran), *CHECKS[task](facts, own, ran)))
