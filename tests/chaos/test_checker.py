"""The checker on made-up histories: each finding, and the nearest history that is sound."""

from types import SimpleNamespace

import pytest

from . import checker
from .facts import Facts
from .limits import LIMITS, NAMED


class Story:
    """Each task is sent at time 0, and the last attempt that returns stores its result."""

    def __init__(self):
        self.events, self.results = [], {}

    def note(self, kind, at=0, pid=1, **fields):
        self.events.append(SimpleNamespace(kind=kind, at=at, pid=pid, **fields))

    def send(self, *parts, tenant="unlimited-1", is_chord=False, **fields):
        """Returns a (family, part) for each part, or for the only one."""
        family, steps = len(self.events), []
        for number, part in enumerate(parts or [{}]):
            earlier = list(range(number))
            after = earlier[-1:] if not is_chord else earlier if number == len(parts) - 1 else []
            steps.append({"part": number, "id": f"{family}.{number}", "task": "plain", "after": after, **part})
        fields = {"began": 0, "accepted": True, "fate": "succeeds", "countdown": 0, **fields}
        self.note("send", family=family, steps=steps, tenant=tenant, is_chord=is_chord, **fields)
        named = [(family, step["part"]) for step in steps]
        return named if len(named) > 1 else named[0]

    def run(self, step, at, seconds=0.01, how="returned", last_page=0, **fields):
        (family, part), attempt = step, f"attempt {len(self.events)}"
        fields = {"retries": 0, "worker": "a", "tenant": self.events[family].tenant, "got": None, "page": 0, **fields}
        self.note("start", at, attempt=attempt, family=family, part=part, admitted=at, **fields)
        if how:
            self.note("end", at + seconds, attempt=attempt, how=how, page=last_page)
        if how == "returned":
            self.result(step, "SUCCESS", attempt)
        return attempt

    def result(self, step, state, value=None):
        self.results["{}.{}".format(*step)] = (state, value)

    def kill(self, at, worker="a", child=None, poison=False):
        self.note("killed", at, began=at, worker=worker, child=child, poison=poison)

    def revoke(self, step, at):
        self.note("revoking", at, family=step[0])
        self.note("revoked", at, family=step[0], began=at)
        self.result(step, "REVOKED")

    def under(self, limit, times, seconds=0.01, **part):
        """Runs a task at each time, to which this limit applies and no other."""
        limit = NAMED[limit]
        for at in times:
            tenant = f"{limit.tier or 'unlimited'}-1"
            self.run(self.send({"task": (*limit.tasks, "plain")[0], "user": "ann", **part}, tenant=tenant), at, seconds)

    def check(self):
        return checker.check(Facts([*self.events, SimpleNamespace(kind="results", results=self.results)]))

    @property
    def found(self):
        """A short story leaves most limits alone."""
        return set(self.check()) - {"never bound"}


@pytest.fixture
def story():
    return Story()


def test_an_accepted_task_that_never_finishes_is_lost(story):
    story.run(story.send(), 1)
    story.send(accepted=False)
    assert not story.found
    story.send()
    assert story.found == {"lost"}


def test_only_a_send_that_redis_itself_lost_is_excused(story):
    story.note("lost writes", began=5, until=6, results=True)
    story.send({}, {}, began=5.5, at=5.6)
    assert not story.found
    story.send(began=4.9, at=4.99)
    story.send(began=6.01, at=6.1)
    assert len(story.check()["lost"]) == 2


@pytest.mark.parametrize(("seconds", "found"), [(1.5, set()), (2.5, {"lost"})])
def test_a_link_goes_with_lost_writes_only_if_it_was_sent_among_them(story, seconds, found):
    story.note("lost writes", began=5, until=6, results=True)
    story.run(story.send({}, {})[0], 4, seconds)
    assert story.found == found


def test_a_running_task_is_not_lost_with_the_record_of_it(story):
    story.note("lost writes", began=0, until=6, results=True)
    story.run(story.send(), 5, 2, how="lease-lost")
    assert story.found == {"lost"}


@pytest.mark.parametrize(("poison", "found"), [(False, set()), (True, {"lost"})])
def test_only_deaths_that_no_other_task_caused_use_up_deliveries(story, poison, found):
    step = story.send()
    for at, worker in enumerate("abc"):
        story.run(step, at, how=None, worker=worker)
        story.kill(at + 0.5, worker, poison=poison)
    story.result(step, "FAILURE")
    assert story.found == found


@pytest.mark.parametrize(
    ("kind", "fault", "is_excused"),
    [
        ("killed", {"worker": "a", "child": None}, True),
        ("killed", {"worker": "a", "child": 1}, True),
        ("killed", {"worker": "a", "child": 2}, False),
        ("killed", {"worker": "c", "child": None}, False),
        ("paused", {"worker": "a", "until": 5}, True),
        ("paused", {"worker": "a", "until": 2.3}, False),
        ("paused", {"worker": "a", "began": -9, "until": -5}, False),
        ("lost writes", {"until": 3, "results": True}, True),
        ("lost writes", {"began": 0.2, "until": 0.5, "results": True}, False),
        ("terminated", {"worker": "a"}, False),
    ],
)
def test_a_repeat_needs_a_fault_that_struck_that_attempt(story, kind, fault, is_excused):
    step = story.send()
    first = story.run(step, 1)
    story.note(kind, 2, **{"began": 2, "poison": False, **fault})
    story.run(step, 6, worker="b", pid=3)
    assert story.found == (set() if is_excused else {"repeated"})
    story.note("settled", 0.1 if "began" in fault else 1.5, attempts=[first])
    assert story.found == {"repeated"}


def test_one_death_excuses_one_repeat_and_the_links_that_it_sends_again(story):
    first, second = story.send({}, {})
    results = [story.run(first, 1), story.run(first, 3, worker="b")]
    story.kill(2)
    for result in results:
        story.run(second, 4, worker="b", got=result)
    assert not story.found
    story.run(second, 5, worker="b", got=results[0])
    assert story.found == {"repeated"}


@pytest.mark.parametrize(("child", "found"), [(1, set()), (None, {"repeated"})])
def test_a_redelivery_excuses_a_repeat_unless_its_death_already_has(story, child, found):
    step = story.send()
    story.run(step, 1)
    story.kill(2, child=child)
    story.note("redelivered", ids=["{}.{}".format(*step)])
    for at in (3, 4):
        story.run(step, at, worker="b", pid=2)
    assert story.found == found


def test_a_task_that_died_before_its_end_sent_no_link(story):
    first, second = story.send({}, {})
    story.run(first, 1, how=None)
    story.kill(2)
    result = story.run(first, 3, worker="b")
    story.run(second, 4, worker="b", got=result)
    story.run(second, 5, worker="b", got=result)
    assert story.found == {"repeated"}


def test_a_link_a_retry_and_a_countdown_wait_their_turn(story):
    first, second = story.send({}, {})
    story.run(second, 1.5, got=story.run(first, 1, seconds=1))
    retried = story.send({"retries": 1})
    story.run(retried, 1, how="retried")
    story.run(retried, 1.02, retries=1)
    story.run(story.send(countdown=1), 0.99)
    story.run(story.send(countdown=1), 1)
    assert story.found == {"out of order"}
    assert len(story.check()["out of order"]) == 3


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 0, 1), (1, 0, 2), (0, 1)])
def test_a_chord_gets_each_members_result_in_order(story, order):
    *members, body = story.send({}, {}, {}, {}, is_chord=True)
    results = [story.run(member, 1) for member in members]
    story.run(body, 2, got=[results[index] for index in order])
    assert story.found == (set() if order == (0, 1, 2) else {"wrong arguments"})


def test_a_task_runs_as_its_own_tenant(story):
    story.run(story.send(), 1, tenant="unlimited-2")
    assert story.found == {"wrong arguments"}


@pytest.mark.parametrize("result", [("FAILURE", None), ("PENDING", None), ("SUCCESS", "attempt 1")])
def test_a_task_that_returned_has_its_own_result(story, result):
    assert story.run(story.send(), 1) == "attempt 1"
    step = story.send()
    story.run(step, 1)
    story.result(step, *result)
    assert story.found == {"wrong result"}


@pytest.mark.parametrize(("at", "found"), [(1.5, set()), (2.5, {"wrong result"})])
def test_a_result_may_be_missing_only_if_it_found_redis_full(story, at, found):
    story.note("full", began=1, until=2)
    step = story.send()
    story.run(step, at)
    story.result(step, "PENDING")
    assert story.found == found


def test_retry_may_overwrite_success_only_after_a_lost_lease(story):
    step = story.send({"retries": 1})
    story.run(step, 1, how="retried")
    story.run(step, 4, retries=1, worker="b")
    story.result(step, "RETRY")
    assert story.found == {"wrong result"}
    story.note("paused", worker="a", began=1.1, until=5)
    assert not story.found


def test_the_rest_of_a_revoked_chain_reads_revoked(story):
    first, second = story.send({}, {})
    story.revoke(first, 1)
    assert story.found == {"wrong result"}
    story.result(second, "REVOKED")
    assert not story.found


@pytest.mark.parametrize(
    ("at", "seconds", "found"), [(0.9, 1, set()), (1.1, 1, {"ignored revoke"}), (0.9, 15, {"ignored revoke"})]
)
def test_a_revoked_task_neither_starts_nor_goes_on_waiting(story, at, seconds, found):
    step = story.send({"deed": "wait_for_abort"})
    story.revoke(step, 1)
    story.run(step, at, seconds)
    assert story.found == found


def test_an_abort_needs_its_cause(story):
    step = story.send()
    story.run(step, 1, seconds=1, how="shutdown")
    story.run(step, 3, worker="b")
    assert story.found == {"wrong abort", "repeated"}
    story.note("terminated", 1.5, worker="a")
    assert not story.found


@pytest.mark.parametrize(("page", "found"), [(3, set()), (0, {"wrong checkpoint"}), (4, {"wrong checkpoint"})])
def test_a_task_resumes_where_a_shutdown_stopped_it(story, page, found):
    step = story.send({"pages": 8})
    story.note("terminated", 1.5, worker="a")
    story.run(step, 1, seconds=1, how="shutdown", last_page=3)
    story.run(step, 3, worker="b", page=page, last_page=8)
    assert story.found == found


@pytest.mark.parametrize(
    ("task", "how", "page", "found"),
    [
        ("long", "preempted", 3, set()),
        ("long", "preempted", 2, {"wrong checkpoint"}),
        ("long", "preempted", 4, {"wrong checkpoint"}),
        ("plain", "preempted", 3, {"wrong abort", "repeated"}),
        ("long", "returned", 3, {"never preempted", "repeated"}),
    ],
)
def test_a_task_that_steps_aside_does_each_page_once(story, task, how, page, found):
    step = story.send({"task": task, "pages": 8})
    story.run(step, 1, seconds=1, how=how, last_page=3)
    story.run(step, 3, worker="b", page=page, last_page=8)
    assert story.found == found


def test_nothing_of_a_refused_canvas_runs(story):
    story.run(story.send({}, {}, {}, is_chord=True, fate="refused", accepted=False)[0], 1)
    assert story.found == {"not refused"}


@pytest.mark.parametrize("limit", [each for each in LIMITS if each.period], ids=lambda limit: limit.name)
def test_one_start_too_many_in_a_window_is_over_a_rate(story, limit):
    story.under(limit.name, [limit.period * index / limit.most for index in range(limit.most)])
    story.under(limit.name, [limit.period * 1.0001])
    assert not story.found
    story.under(limit.name, [limit.period * 0.999])
    assert story.found == {"over a rate"}


def test_rates_go_by_cost_group_and_algorithm(story):
    story.under("user rate", [1] * 7, user="ann")
    story.under("user rate", [1] * 7, user="bob")
    story.under("fixed", [0.9] * 7 + [1.1] * 7)
    story.under("vendor", [1] * 10, cost=3)
    assert not story.found
    story.under("vendor", [1.5])
    assert story.found == {"over a rate"}


@pytest.mark.parametrize("last", [5.9, 6.1])
def test_lost_charges_let_a_rate_admit_that_much_more_and_no_more(story, last):
    story.note("lost writes", began=5.5, until=6, results=True)
    story.under("user rate", [5.4] * 4 + [5.6] * 3 + [6.1] * 3)
    assert not story.found
    story.under("user rate", [last])
    assert story.found == {"over a rate"}


@pytest.mark.parametrize("limit", [each for each in LIMITS if not each.period], ids=lambda limit: limit.name)
def test_one_task_too_many_at_once_is_over_a_cap(story, limit):
    story.under(limit.name, [1] * limit.most + [2], seconds=1)
    assert not story.found
    story.under(limit.name, [1.998], seconds=0.001)
    assert story.found == {"over a cap"}


def test_a_limit_has_bound_once_it_was_full_while_a_task_waited(story):
    story.under("user rate", [1] * 7)
    story.under("exports", [1, 2, 3], seconds=0.5)
    assert set(story.check()["never bound"]) == set(NAMED)
    story.under("user rate", [2.1])
    story.under("exports", [1.1], seconds=0.5)
    assert set(story.check()["never bound"]) == set(NAMED) - {"user rate", "exports"}


STALL_EXCUSES = {
    "its limit is full": lambda story: story.under("user cap", [0.1], seconds=4.8),
    "the pool is full": lambda story: [story.run(story.send(), 0.1, seconds=4.8) for _ in range(4)],
    "a fault is at work": lambda story: story.note("disturbed", began=0.5, until=4.5),
    "the machine is busy": lambda story: story.note("paused", worker=None, began=0.5, until=4.5),
    "the worker is stopping": lambda story: story.note("terminated", 1, worker="a"),
    "the worker is connecting": lambda story: story.note("not serving", 1, worker="a"),
}


@pytest.mark.parametrize("excuse", STALL_EXCUSES)
def test_a_task_that_waits_beside_a_free_worker_has_stalled(story, excuse):
    story.note("serving", worker="a")
    story.under("user cap", [5])
    story.under("user cap", [0.1], seconds=4.8, user="bob")
    story.note("disturbed", began=1, until=2)
    story.note("disturbed", began=3, until=4)
    assert story.found == {"stalled"}
    STALL_EXCUSES[excuse](story)
    assert not story.found


def test_what_the_run_saw_for_itself_is_reported(story):
    story.note("complaint", about="leaked", text="a key")
    assert story.check()["leaked"] == ["a key"]


@pytest.mark.parametrize(
    ("kill", "allowed"), [(None, {2}), ({}, {1, 2}), ({"child": 1}, {1, 2, 3}), ({"worker": "c"}, {2})], ids=str
)
def test_usage_is_exact_but_for_the_runs_that_a_fault_struck(story, kill, allowed):
    story.run(story.send(), 1, worker="b", pid=2)
    story.run(story.send(), 1)
    if kill is not None:
        story.kill(2, **kill)
    story.note("usage", runs={}, idle_at=9)
    for runs in range(5):
        story.events[-1].runs = {"unlimited-1": runs}
        assert ("wrong usage" not in story.found) == (runs in allowed)
